"""Checkpoints for a user's own program: `save`, `restore`, and stopping on a signal."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any

import keras

from densedemo.checkpoint import provenance, state
from densedemo.checkpoint.format import folder
from densedemo.embedding.engines.base import active_engine
from densedemo.embedding.optimizer import Optimizer
from densedemo.errors import DenseDemoError, SharedError
from densedemo.files import local_path
from densedemo.runtime import watchdog
from densedemo.runtime.signals import Signals
from densedemo.training.inputs.reader import BatchSource
from densedemo.training.series import Series

_series: dict[str, Series] = {}


@dataclass(frozen=True)
class Restored:
    """`path` is None, and `step` 0, if there was nothing to restore."""

    path: Path | None = None
    step: int = 0
    extra: Any = None


def series_at(directory: str | os.PathLike[str]) -> Series:
    """The same one for every call of this process, so that it knows which checkpoints are its own."""
    place = active_engine().cluster.collectively(lambda: os.path.realpath(local_path(directory)))
    if place not in _series:
        _series[place] = Series(directory)
    return _series[place]


def save(
    directory: str | os.PathLike[str],
    model: keras.Model,
    optimizer: Optimizer | None,
    *,
    step: int | None = None,
    data: BatchSource | None = None,
    keep: int | None = None,
    keep_best: str | None = None,
    metrics: dict[str, float] | None = None,
    extra: Any = None,
) -> Path:
    """Adds a checkpoint to a folder, and returns its path. Every process calls this.

    Args:
        optimizer: None saves the weights alone.
        step: the batches taken so far; by default the optimizer's count of steps, or without
            an optimizer the count of saves.
        data: the Reader. With it `restore` can refuse other data, and `export` takes raw values.
        keep: remove all but so many of the newest checkpoints,
        keep_best: and the one with the best value of this entry of `metrics`. Put "min:" or
            "max:" before a name that is not a usual loss or score.
        extra: JSON of your own, which `restore` returns.
    """

    def checked_notes() -> dict[str, Any]:
        _check_optimizer(optimizer)
        if keep is not None and keep < 1:
            raise DenseDemoError(f"keep must be 1 or more, or None for all, not {keep}.")
        if keep_best and folder.goal_of(keep_best)[0] not in (metrics or {}) and metrics:
            raise DenseDemoError(
                f"keep_best is {keep_best!r}, but metrics has {', '.join(metrics)}."
            )
        notes = {"extra": extra, "metrics": {n: float(v) for n, v in (metrics or {}).items()}}
        try:
            json.dumps(notes, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise DenseDemoError(f"extra and metrics must be finite and JSON ({error}).") from error
        return notes

    notes = active_engine().cluster.collectively(checked_notes)
    series = series_at(directory)
    if step is None and optimizer:
        step = int(optimizer.iterations) + optimizer.skipped_steps
    elif step is None:
        step = folder.step_of(series.newest) + 1 if series.newest else 0
    notes |= {"keras": state.keras_config(model), "data": data and provenance.describe(data, step)}
    arrays = data.batches.raw_ids if data else {}
    return series.add(model, optimizer, int(step), notes, arrays, keep, keep_best)


def restore(
    path: str | os.PathLike[str],
    model: keras.Model,
    optimizer: Optimizer | None,
    *,
    data: BatchSource | None = None,
    missing_ok: bool = False,
) -> Restored:
    """Restores a checkpoint, or the newest whole one in a folder. Every process calls this.

    Args:
        optimizer: None restores the weights alone.
        data: refuse the checkpoint if it was saved with a Reader of other batches.
        missing_ok: for the folder that this job will save to. It is checked and locked now, and
            having no checkpoint is no error.
    """
    cluster = active_engine().cluster
    cluster.collectively(lambda: _check_optimizer(optimizer))
    series = series_at(path)
    if missing_ok and not state.on_first(cluster, lambda: folder.is_checkpoint(series.directory)):
        series.claim()
    before, checkpoint = series.newest, series.find()
    if checkpoint is None:
        if missing_ok:
            return Restored()
        raise SharedError(str(folder.none_found(series.directory)))
    try:
        if data:
            cure = "To go on with other data, leave out `data`."
            cluster.collectively(lambda: provenance.check_same_batches(checkpoint, data, cure))
        with watchdog.phase("restoring a checkpoint"):
            state.read(checkpoint, model, optimizer)
    except DenseDemoError:
        series.newest = before
        raise
    place = Path(state.on_first(cluster, lambda: os.path.realpath(checkpoint.path)))
    if not series.newest and folder.has_step_name(place):  # named itself, and not by its folder
        series_at(place.parent).newest = place
    manifest = checkpoint.manifest
    return Restored(checkpoint.path, manifest.step, manifest.notes.get("extra"))


class StopSignals(Signals):
    """A block in which SIGTERM and Ctrl-C, to any process, make `received()` true in all.

    After a signal, leaving the block ends the program with status 143 or 130.
    """

    def __init__(self) -> None:
        super().__init__(active_engine().cluster)

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        try:
            if kind is None and self.poll() and self.agreed:
                raise SystemExit(128 + self.agreed)
        finally:
            super().__exit__(kind, error, trace)


def _check_optimizer(optimizer: object) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise DenseDemoError(
            f"checkpoints take a densedemo.Optimizer or None, not {type(optimizer).__name__}."
        )
