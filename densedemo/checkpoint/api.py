"""Checkpoints for a user's own program: `save`, `restore`, and stopping on a signal."""

import json
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Protocol

import keras

from densedemo import limits
from densedemo.checkpoint import input_specs, provenance, restoring
from densedemo.checkpoint.contents import Optimizer, keras_config
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.names import step_of
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.checkpoint.key_origins import KeyOrigins
from densedemo.checkpoint.manager import CheckpointManager, Policy
from densedemo.data.batches.base import Batches
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import Context, current
from densedemo.errors import DenseDemoError, SharedError
from densedemo.files import Location, Name, locate
from densedemo.runtime.signals import Signals


class DataSource(Protocol):
    """What checkpoints need of a `densedemo.Reader`."""

    batches: Batches


@dataclass(frozen=True)
class Restored:
    """The restored checkpoint's `path`, `step` and `extra`. Without one, they are None, 0 and None."""

    path: Location | None = None
    step: int = 0
    extra: Any = None


def save(
    directory: Name,
    model: keras.Model,
    optimizer: Optimizer | None,
    *,
    step: int | None = None,
    data: DataSource | None = None,
    keep: int | None = None,
    keep_best: str | None = None,
    metrics: dict[str, float] | None = None,
    extra: object = None,
    full_every: int = 1,
    background: bool = False,
) -> Location:
    """Adds a checkpoint to a folder, and returns its path. Every process calls this.

    A folder with checkpoints that this model has neither saved nor restored is refused.

    Args:
        optimizer: None saves the weights alone.
        step: the batches taken so far. By default it is the optimizer's count, or without an optimizer
            the count of saves.
        data: the Reader. With it `restore` can refuse other data, and `export` takes raw values.
        keep: how many of the newest checkpoints stay. By default all do.
        keep_best: also keep the checkpoint with the best value of this entry of `metrics`. Put "min:" or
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
        return locate(directory)
    comm = context.comm
    unreported = context.drain()
    policy = comm.collectively(
        lambda: Policy(keep=keep, keep_best=keep_best, full_every=full_every)
    )
    notes = comm.collectively(lambda: notes_for(model, optimizer, policy, metrics, extra))
    manager = CheckpointManager(context, directory, policy, model)
    context.finish_saving()
    if step is None and optimizer:
        step = optimizer.batches_taken()
    elif step is None:
        step = step_of(manager.newest) + 1 if manager.newest else 0
    elif unreported and not (optimizer and step == optimizer.batches_taken()):
        # The caller has counted losses, and more batches than those have been applied.
        step += unreported
    if data:
        origins = context.state_of(KeyOrigins)
        comm.collectively(lambda: origins.pass_on_versions(model, data.batches))
        notes["data"] = provenance.describe(data.batches, step)
    ids = data.batches.raw_ids if data else {}
    return manager.save(model, optimizer, (int(step), 0), notes, ids, background)


def wait_for_save() -> None:
    """Returns once the checkpoint that is being written in the background is there. All processes call it.

    Example:
        path = densedemo.save("ckpt", model, optimizer, background=True)
        densedemo.wait_for_save()
    """
    current().finish_saving()


def notes_for(
    model: keras.Model,
    optimizer: object,
    policy: Policy,
    metrics: dict[str, float] | None,
    extra: object,
) -> dict[str, object]:
    """Checks what a program asks to save, and returns the notes of its checkpoint."""
    _check_types(model, optimizer)
    metrics = metrics or {}
    if metrics and policy.metric and policy.metric not in metrics:
        raise DenseDemoError(
            f"keep_best is {policy.keep_best!r}, but metrics has {', '.join(metrics)}."
        )
    notes = {"extra": extra, "metrics": {name: float(value) for name, value in metrics.items()}}
    try:
        limits.check_nesting(notes)
        json.dumps(notes, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise DenseDemoError(f"extra and metrics must be finite and JSON ({error}).") from error
    return {**notes, "keras": keras_config(model), "data": None, **input_specs.note_on(model)}


def restore(
    path: Name,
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
        missing_ok: pass it for the folder that this job will save to. The folder is checked and locked
            now, and having no checkpoint is no error.
        drop_limits: go on training tables that lack the `admit_after`, `expire_after` or `capacity`
            that they were saved with. Otherwise those are refused.

    Example:
        step = densedemo.restore("ckpt", model, optimizer, data=data, missing_ok=True).step
    """
    context = current()
    if _only_trains(context):
        return Restored()
    comm = context.comm
    comm.collectively(lambda: _check_types(model, optimizer))
    manager = CheckpointManager(context, path, Policy(), model)
    context.finish_saving()
    if missing_ok and not comm.on_first(lambda: folder.is_checkpoint(manager.path)):
        manager.lock()
    checkpoint = manager.find()
    if checkpoint is None:
        if missing_ok:
            return Restored()
        raise SharedError(str(folder.none_found(manager.path)))
    if data:
        cure = "To go on with other data, leave out `data`."
        comm.collectively(lambda: provenance.check_same_batches(checkpoint, data.batches, cure))
    if optimizer:
        if not drop_limits:
            comm.collectively(lambda: _check_limits_kept(checkpoint, model))
        comm.collectively(lambda: restoring.inherit_rule(checkpoint, optimizer))
    context.drain(afresh=True)
    restoring.restore(context.engine, checkpoint, model, optimizer)
    manager.continue_from(checkpoint, optimizer)
    context.state_of(KeyOrigins).note_restored(tables_of(model.weights), checkpoint)
    manifest = checkpoint.manifest
    return Restored(checkpoint.path, manifest.step, manifest.notes.get("extra"))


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
    """Returns whether other processes hold the model's state, and another one saves and restores it."""
    return not context.engine.catalog.in_own_memory and not context.is_first


def _check_limits_kept(checkpoint: Checkpoint, model: keras.Model) -> None:
    if first := next(restoring.dropped_limits(checkpoint.manifest, tables_of(model.weights)), None):
        table, dropped = first
        options = ", ".join(f"{option}={value}" for option, value in dropped.items())
        raise DenseDemoError(
            f"table {table.name!r} has {options} in {checkpoint.path}, and would go on without. "
            "Give its Table the same, or pass drop_limits=True."
        )


def _check_types(model: object, optimizer: object) -> None:
    if not isinstance(model, keras.Layer):
        raise DenseDemoError(
            f"checkpoints take the Keras model that has the Embedding layers, not a {type(model).__name__}."
        )
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise DenseDemoError(
            f"checkpoints take a densedemo.Optimizer or None, not {type(optimizer).__name__}."
        )
