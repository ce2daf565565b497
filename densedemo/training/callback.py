"""Checkpoints under `model.fit`."""

import math
import os
from typing import Any

import keras

from densedemo.checkpoint import api, state
from densedemo.checkpoint.format import folder
from densedemo.embedding.engines.base import active_engine
from densedemo.errors import DenseDemoError
from densedemo.runtime import watchdog
from densedemo.training.series import Timetable


class CheckpointCallback(keras.callbacks.Callback):
    """Saves during `fit` and at its end; on SIGTERM or Ctrl-C it saves and ends the program.

    With neither `save_steps` nor `save_minutes`, or with `keep_best`, it saves after each epoch.

    Args:
        keep: how many of the newest checkpoints stay; None for all.
        keep_best: a name in Keras's logs, such as "val_loss". The first process's value counts.

    Attributes:
        step, epoch, batch: the batches taken in all, the epochs finished, and the batches since.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        save_steps: int | None = None,
        save_minutes: float | None = None,
        keep: int | None = 3,
        keep_best: str | None = None,
    ) -> None:
        super().__init__()
        self._directory, self._keep, self._keep_best = directory, keep, keep_best
        self._timetable = Timetable(save_steps, save_minutes)
        self._every_epoch = bool(keep_best) or not (save_steps or save_minutes)
        self.step = self.epoch = self.batch = 0
        self._saved: tuple[int, int] | None = None
        self._compiled_rate: float | None = None
        if keep_best:
            folder.goal_of(keep_best)

    def resume(self, model: keras.Model) -> int:
        """Restores a compiled model if there is a checkpoint. Returns `initial_epoch` for `fit`."""
        if getattr(model, "optimizer", None) is None:
            raise DenseDemoError(
                "compile the model before resuming, or its optimizer state is lost."
            )
        restored = api.restore(self._directory, model, model.optimizer, missing_ok=True)
        place = restored.extra if isinstance(restored.extra, dict) else {}
        self.step, self.epoch, self.batch = (
            restored.step,
            place.get("epoch", 0),
            place.get("batch", 0),
        )
        self._compiled_rate = _plain_rate(model)
        compiled, reached = place.get("learning_rates", (None, None))
        if reached is not None and compiled == self._compiled_rate:  # a callback may have moved it
            model.optimizer.learning_rate = reached
        self._saved = (self.step, self.epoch) if restored.path else None
        return self.epoch

    def on_train_begin(self, logs: Any = None) -> None:
        series = api.series_at(self._directory)
        series.claim()
        series.refuse_others("Pass initial_epoch=callback.resume(model) to fit")
        self._compiled_rate = self._compiled_rate or _plain_rate(self.model)
        self._signals = api.StopSignals()
        self._signals.__enter__()
        self._timetable.saved(0.0)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch, self.batch = epoch, 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.step, self.batch = self.step + batch + 1 - self.batch, batch + 1
        watchdog.at_step(self.step)
        watchdog.progressed()
        if self._signals.received():
            self.on_train_end()
        elif self._timetable.is_due(self.step, self._signals.seconds):
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.epoch, self.batch = epoch + 1, 0

        def figures() -> dict[str, float]:
            if self._keep_best and folder.goal_of(self._keep_best)[0] not in logs:
                raise DenseDemoError(
                    f"keep_best is {self._keep_best!r}; fit logs {', '.join(logs)}."
                )
            return {n: v for n, v in logs.items() if isinstance(v, float) and math.isfinite(v)}

        if self._every_epoch or self._saved == (self.step, epoch):
            self._save(state.on_first(active_engine().cluster, figures))

    def on_train_end(self, logs: Any = None) -> None:
        self._save()
        self._signals.__exit__(None, None, None)

    def _save(self, metrics: dict[str, float] | None = None) -> None:
        if self._saved == (self.step, self.epoch):
            return
        api.save(
            self._directory,
            self.model,
            self.model.optimizer,
            step=self.step,
            keep=self._keep,
            keep_best=self._keep_best,
            metrics=metrics,
            extra={
                "epoch": self.epoch,
                "batch": self.batch,
                "learning_rates": [self._compiled_rate, _plain_rate(self.model)],
            },
        )
        self._saved = self.step, self.epoch
        self._signals.poll()
        self._timetable.saved(self._signals.seconds)


def _plain_rate(model: keras.Model) -> float | None:
    """None for a schedule, which follows from the step."""
    rate = model.optimizer.get_config()["learning_rate"]
    return rate if isinstance(rate, float) else None
