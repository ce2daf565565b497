"""The one place that decides when to save and what to keep, for runners, `save` and `fit` alike."""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from densedemo.checkpoint.chain import moves_every_row
from densedemo.checkpoint.directory import CheckpointDirectory
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.saving import Contents, Save
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import current
from densedemo.embedding.engine import Engine
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime import watchdog
from densedemo.runtime.signals import Signals
from densedemo.training.optimizer import Optimizer

Position = tuple[int, int]  # the step, and under `fit` the epoch, which also moves between steps


@dataclass(frozen=True)
class Policy:
    save_steps: int | None = None
    save_minutes: float | None = None
    keep: int | None = None  # so many of the newest; None for all
    keep_best: str | None = None  # and the best by this metric
    full_every: int = 1  # one save in so many is full, and the others are deltas

    def __post_init__(self) -> None:
        if not hasattr(self.full_every, "__index__") or self.full_every < 1:
            raise DenseDemoError(
                f"full_every must be a whole number above 0, not {self.full_every!r}."
            )
        if self.keep is not None and self.keep < 1:
            raise DenseDemoError(f"keep must be 1 or more, or None for all, not {self.keep}.")
        if self.keep_best:
            folder.goal_of(self.keep_best)  # refuses a metric that may as well fall as rise

    @property
    def metric(self) -> str | None:
        return folder.goal_of(self.keep_best)[0] if self.keep_best else None


def identity_of(optimizer: Optimizer | None) -> object:
    """A value that is equal only for the same optimizer, and does not keep it alive."""
    return weakref.ref(optimizer) if optimizer else "no optimizer"


class CheckpointManager:
    """Every process makes one and calls the same methods."""

    def __init__(self, engine: Engine, directory: CheckpointDirectory, policy: Policy) -> None:
        if policy.full_every > 1 and not engine.snapshots:
            raise SharedError(
                f"full_every needs the native or CUDA kernels, and this is {engine.description}. "
                "Leave it out, or use a run_sok_* runner on those."
            )
        self._engine, self.directory, self.policy = engine, directory, policy
        self.saved: Position | None = None  # where the job stood at its newest checkpoint
        self._saved_metrics = False
        self._best: float | None = None
        self._clock: Signals | None = None
        self._saved_at = 0.0

    def start_clock(self, signals: Signals) -> None:
        """`save_minutes` goes by the seconds of `signals`, which are the same in all processes."""
        self._clock, self._saved_at = signals, 0.0

    def resume_at(self, position: Position, has_metrics: bool = True) -> None:
        self.saved, self._saved_metrics = position, has_metrics
        if keep_best := self.policy.keep_best:
            path = self.directory.path
            self._best = self._engine.comm.on_first(lambda: folder.best_in(path, keep_best)[1])

    def is_due(self, step: int) -> bool:
        steps, minutes = self.policy.save_steps, self.policy.save_minutes
        late = minutes and self._clock and self._clock.seconds - self._saved_at >= 60 * minutes
        return bool(late or (steps and step % steps == 0))

    def is_best(self, metrics: Mapping[str, float]) -> bool:
        keep_best, value = self.policy.keep_best, metrics.get(self.policy.metric or "", math.nan)
        return bool(
            keep_best and math.isfinite(value) and folder.is_better(keep_best, value, self._best)
        )

    def has_news(self, position: Position, metrics: Mapping[str, float]) -> bool:
        """A position is saved again only if it has since been evaluated, and is the best so far."""
        return position != self.saved or (not self._saved_metrics and self.is_best(metrics))

    def save(
        self,
        model: keras.Model,
        optimizer: Optimizer | None,
        position: Position,
        notes: Mapping[str, Any],
        data_arrays: Mapping[str, np.ndarray],
        background: bool = False,
        announce: Callable[[Path], object] = str,
        may_replace: bool = True,
    ) -> Path:
        """Adds a checkpoint, and removes those that the policy does not keep. `notes` has "metrics".

        In the `background` it may return before the checkpoint is there; `announce` is called once it is.
        A step that the same model and optimizer save again is replaced, if it `may_replace`.
        """
        engine, policy, directory = self._engine, self.policy, self.directory
        step, metrics, tables = position[0], notes["metrics"], tables_of(model.weights)
        current().finish_saving()
        current().drain()
        before = self.saved, self._saved_metrics, self._best

        def done(path: Path | None, crc32: int) -> None:
            if path:
                directory.add(path, crc32, identity_of(optimizer))
                announce(path)
            else:
                self.saved, self._saved_metrics, self._best = before

        with watchdog.phase("saving a checkpoint"):
            directory.prepare_to_save(step)
            replaces = self._earlier_save_of(step, optimizer) if may_replace else None
            if replaces and not metrics:  # a step that is saved again keeps those that it had
                notes = {
                    **notes,
                    "metrics": engine.comm.on_first(lambda: folder.metrics_of(replaces)),
                }
            if optimizer:
                optimizer.prepare(model.trainable_weights, engine)
            delta = directory.chain.begin(
                engine, tables, optimizer is not None, step, policy.full_every
            )
            contents = Contents(model, optimizer, step, notes, data_arrays, delta, replaces)
            background = (
                background and bool(engine.snapshots) and not moves_every_row(engine, tables)
            )
            prune = partial(folder.prune, directory.path, policy.keep, policy.keep_best)
            path = Save(engine, directory.path, contents, background, prune, done).path
        self.saved, self._saved_metrics = position, bool(metrics)
        self._best = metrics[policy.metric] if self.is_best(metrics) else self._best
        if not background:
            current().finish_saving()
        if self._clock:
            self._clock.poll()
            self._saved_at = self._clock.seconds
        return path

    def _earlier_save_of(self, step: int, optimizer: Optimizer | None) -> Path | None:
        """The newest checkpoint, if it is of this step and of this very training."""
        newest = self.directory.newest
        if not newest or folder.step_of(newest) != step:
            return None
        is_own = self.saved or self.directory.saved_with == identity_of(optimizer)
        return newest if is_own else None
