"""Checkpoints for a user's own program: `save`, `restore`, and stopping on a signal."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import keras

from densedemo import limits
from densedemo.checkpoint import input_specs, options, provenance, state
from densedemo.checkpoint.directory import CheckpointDirectory
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.checkpoint.key_origins import KeyOrigins
from densedemo.checkpoint.manager import CheckpointManager, Policy, identity_of
from densedemo.data.batches.base import Batches
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import Context, current
from densedemo.errors import DenseDemoError, SharedError
from densedemo.files import local_path
from densedemo.runtime import watchdog
from densedemo.runtime.signals import Signals
from densedemo.training.optimizer import Optimizer

_directories: WeakKeyDictionary[keras.Model, dict[str, CheckpointDirectory]] = WeakKeyDictionary()


class DataSource(Protocol):
    """A `Reader`."""

    batches: Batches


@dataclass(frozen=True)
class Restored:
    """The checkpoint's `path`, `step` and `extra`: None, 0 and None if there was nothing to restore."""

    path: Path | None = None
    step: int = 0
    extra: Any = None


def directory_at(
    context: Context, path: str | os.PathLike[str], model: keras.Model
) -> CheckpointDirectory:
    """The same one for every call with this model, so that it knows which checkpoints are its own."""
    place = context.comm.collectively(lambda: os.path.realpath(local_path(path)))
    known = _directories.setdefault(model, {})
    if place not in known:
        known[place] = CheckpointDirectory(context.comm, path)
    return known[place]


def save(
    directory: str | os.PathLike[str],
    model: keras.Model,
    optimizer: Optimizer | None,
    *,
    step: int | None = None,
    data: DataSource | None = None,
    keep: int | None = None,
    keep_best: str | None = None,
    metrics: dict[str, float] | None = None,
    extra: Any = None,
    full_every: int = 1,
    background: bool = False,
) -> Path:
    """Adds a checkpoint to a folder, and returns its path. Every process calls this.

    A folder with checkpoints that this model has neither saved nor restored is refused.

    Args:
        optimizer: None saves the weights alone.
        step: the batches taken so far; by default the optimizer's count, or without
            an optimizer the count of saves.
        data: the Reader. With it `restore` can refuse other data, and `export` takes raw values.
        keep: remove all but so many of the newest checkpoints,
        keep_best: and the one with the best value of this entry of `metrics`. Put "min:" or
            "max:" before a name that is not a usual loss or score.
        extra: JSON of your own, which `restore` returns.
        full_every: one save in so many is full. Those between are deltas, with only the rows that changed.
        background: return once the state is frozen, and write it while training goes on. The checkpoint
            appears, or its failure is raised, at a later step of a `Trainer`, in `wait_for_save`, at the
            next save or restore, or when the program ends.

    Example:
        densedemo.save("ckpt", model, optimizer, step=step, data=data, keep=3)
    """
    context = current()
    if _only_trains(context):
        return Path(directory)
    ahead = context.drain()
    if step is not None and ahead and not (optimizer and step == optimizer.batches_taken()):
        step += ahead  # the caller has counted losses
    policy = context.comm.collectively(
        lambda: Policy(keep=keep, keep_best=keep_best, full_every=full_every)
    )
    notes = context.comm.collectively(lambda: notes_for(model, optimizer, policy, metrics, extra))
    place = directory_at(context, directory, model)
    wait_for_save()
    if step is None and optimizer:
        step = optimizer.batches_taken()
    elif step is None:
        step = folder.step_of(place.newest) + 1 if place.newest else 0
    if data:
        origins = context.state_of(KeyOrigins)
        context.comm.collectively(lambda: origins.pass_on_versions(model, data.batches))
    notes["data"] = data and provenance.describe(data.batches, step)
    manager = CheckpointManager(context.engine, place, policy)
    ids = data.batches.raw_ids if data else {}
    return manager.save(model, optimizer, (int(step), 0), notes, ids, background)


def wait_for_save() -> None:
    """Returns once a checkpoint that is being written in the background is there. All processes call it."""
    current().finish_saving()


def notes_for(
    model: keras.Model,
    optimizer: object,
    policy: Policy,
    metrics: dict[str, float] | None,
    extra: Any,
) -> dict[str, Any]:
    """Checks what a program asks to save, and returns the notes of its checkpoint."""
    _check_optimizer(optimizer)
    if metrics and policy.metric and policy.metric not in metrics:
        raise DenseDemoError(
            f"keep_best is {policy.keep_best!r}, but metrics has {', '.join(metrics)}."
        )
    notes = {"extra": extra, "metrics": {n: float(v) for n, v in (metrics or {}).items()}}
    try:
        limits.check_nesting(notes)
        json.dumps(notes, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise DenseDemoError(f"extra and metrics must be finite and JSON ({error}).") from error
    return notes | {"keras": state.keras_config(model), "data": None} | input_specs.note_on(model)


def restore(
    path: str | os.PathLike[str],
    model: keras.Model,
    optimizer: Optimizer | None,
    *,
    data: DataSource | None = None,
    missing_ok: bool = False,
    drop_limits: bool = False,
) -> Restored:
    """Restores a checkpoint, or the newest whole one in a folder. Every process calls this.

    Args:
        model: its dense weights are matched by order, name and shape.
        optimizer: None restores the weights alone. One that names no rule takes the checkpoint's.
        data: refuse the checkpoint if it was saved with a Reader of other batches.
        missing_ok: for the folder that this job will save to. It is checked and locked now, and
            having no checkpoint is no error.
        drop_limits: go on training tables that lack the `admit_after`, `expire_after` or `capacity`
            that they were saved with. Otherwise those are refused.

    Example:
        step = densedemo.restore("ckpt", model, optimizer, data=data, missing_ok=True).step
    """
    context = current()
    if _only_trains(context):
        return Restored()
    comm = context.comm
    comm.collectively(lambda: _check_optimizer(optimizer))
    directory = directory_at(context, path, model)
    wait_for_save()
    if missing_ok and not comm.on_first(lambda: folder.is_checkpoint(directory.path)):
        directory.lock()
    checkpoint = directory.find()
    if checkpoint is None:
        if missing_ok:
            return Restored()
        raise SharedError(str(folder.none_found(directory.path)))
    if data:
        cure = "To go on with other data, leave out `data`."
        comm.collectively(lambda: provenance.check_same_batches(checkpoint, data.batches, cure))
    if optimizer and not drop_limits:
        comm.collectively(lambda: _check_limits(checkpoint, model))
    if optimizer:
        comm.collectively(lambda: options.pass_on_rule(checkpoint, optimizer))
    with watchdog.phase("restoring a checkpoint"):
        state.read(context.engine, checkpoint, model, optimizer)
    _take_over(context, directory, checkpoint, model, optimizer)
    context.state_of(KeyOrigins).note_restored(tables_of(model.weights), checkpoint)
    manifest = checkpoint.manifest
    return Restored(checkpoint.path, manifest.step, manifest.notes.get("extra"))


def _check_limits(checkpoint: Checkpoint, model: keras.Model) -> None:
    for table, dropped in options.dropped_limits(checkpoint.manifest, tables_of(model.weights)):
        limits = ", ".join(f"{option}={value}" for option, value in dropped.items())
        raise DenseDemoError(
            f"table {table.name!r} has {limits} in {checkpoint.path}, and would go on without. "
            "Give its Table the same, or pass drop_limits=True."
        )


def _take_over(
    context: Context,
    directory: CheckpointDirectory,
    checkpoint: Checkpoint,
    model: keras.Model,
    optimizer: Optimizer | None,
) -> None:
    """Lets a model that has restored a checkpoint add to that checkpoint's folder."""
    for other in _directories[model].values():
        other.saved_with = None
    place = checkpoint.path
    if place == directory.path:  # it was named itself, and not by its folder
        place = Path(context.comm.on_first(lambda: os.path.realpath(checkpoint.path)))
        if not folder.has_step_name(place):
            return
        directory = directory_at(context, place.parent, model)
    directory.continue_from(place.name)
    # Saving its step again may replace it, unless that would lose an optimizer's or a runner's state.
    manifest = checkpoint.manifest
    if bool(manifest.optimizer) == bool(optimizer) and "run" not in manifest.notes:
        directory.saved_with = identity_of(optimizer)


class StopSignals(Signals):
    """A block in which SIGTERM and Ctrl-C, to any process, make `received()` true in all.

    After a signal, leaving the block ends the program with status 143 or 130.

    Example:
        with densedemo.StopSignals() as stop:
            for loss in trainer.train(batches):
                if stop.received():
                    break
            densedemo.save("ckpt", model, optimizer)
    """

    def __init__(self) -> None:
        super().__init__(current().comm)

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        try:
            if kind is None and self.poll() and self.stop_signal:
                raise SystemExit(128 + self.stop_signal)
        finally:
            super().__exit__(kind, error, trace)


def _only_trains(context: Context) -> bool:
    """A worker of parameter servers leaves the state to its chief."""
    return not context.engine.catalog.in_own_memory and not context.is_first


def _check_optimizer(optimizer: object) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise DenseDemoError(
            f"checkpoints take a densedemo.Optimizer or None, not {type(optimizer).__name__}."
        )
