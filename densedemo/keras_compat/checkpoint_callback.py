"""Checkpoints under `model.fit`."""

import math
import os
import weakref

import keras
import numpy as np

from densedemo.checkpoint import api
from densedemo.checkpoint.contents import dense_weights
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.checkpoint.manager import CheckpointManager, Policy
from densedemo.embedding.context import current
from densedemo.errors import DenseDemoError
from densedemo.keras_compat.keras_step import running_fits
from densedemo.runtime import watchdog

_Logs = dict[str, object] | None


class CheckpointCallback(keras.callbacks.Callback):
    """Saves checkpoints during `fit` and at its end. On SIGTERM or Ctrl-C it saves and ends the program.

    With neither `save_steps` nor `save_minutes`, or with `keep_best`, it saves after each epoch.
    The last checkpoint has the weights that `fit` ends on, such as the averages of `use_ema`.

    Args:
        keep: how many of the newest checkpoints stay; None for all.
        keep_best: a name in Keras's logs, such as "val_loss".
        full_every: as for `save`.
        background: write the saves of `save_steps` and `save_minutes` while training goes on.

    Attributes:
        step, epoch, batch: the batches taken in all, the epochs finished, and the batches since.

    Example:
        callback = densedemo.CheckpointCallback("ckpt")
        model.fit(dataset, epochs=10, initial_epoch=callback.resume(model), callbacks=[callback])
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        save_steps: int | None = None,
        save_minutes: float | None = None,
        keep: int | None = 3,
        keep_best: str | None = None,
        full_every: int = 1,
        background: bool = False,
    ) -> None:
        super().__init__()
        self._directory = directory
        self._background = background
        self._policy = Policy(save_steps, save_minutes, keep, keep_best, full_every)
        self._saves_every_epoch = bool(keep_best) or not (save_steps or save_minutes)
        self.step = self.epoch = self.batch = 0
        self._compiled_rate: float | None = None
        self._managed_model: weakref.ref[keras.Model] | None = None

    def _manage(self, model: keras.Model) -> None:
        """Makes a manager for this model, unless it has one. Nothing of an earlier model's carries over."""
        if self._managed_model:
            if self._managed_model() is model:
                return
            self.step = self.epoch = self.batch = 0
            self._compiled_rate = None
        self._manager = CheckpointManager(current(), self._directory, self._policy, model)
        self._managed_model = weakref.ref(model)

    def resume(self, model: keras.Model, *, drop_limits: bool = False) -> int:
        """Restores a compiled model if there is a checkpoint. Returns `initial_epoch` for `fit`.

        `drop_limits` is as for `restore`.
        """
        if getattr(model, "optimizer", None) is None:
            raise DenseDemoError(
                "compile the model before resuming, or its optimizer state is lost."
            )
        self._manage(model)
        restored = api.restore(
            self._directory, model, model.optimizer, missing_ok=True, drop_limits=drop_limits
        )
        extra = restored.extra if isinstance(restored.extra, dict) else {}
        self.step = restored.step
        self.epoch = extra.get("epoch", 0)
        self.batch = extra.get("batch", 0)
        self._compiled_rate = _plain_rate(model)
        # A callback may have moved the rate. That holds, unless the model is now compiled with another.
        compiled, reached = extra.get("learning_rates", (None, None))
        if reached is not None and compiled == self._compiled_rate:
            model.optimizer.learning_rate = reached
        if restored.path:
            self._manager.resume_at((self.step, self.epoch))
        return self.epoch

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._manage(self.model)
        api.wait_for_save()
        self._manager.claim("Pass initial_epoch=callback.resume(model) to fit")
        self._compiled_rate = self._compiled_rate or _plain_rate(self.model)
        self._signals = api.StopSignals()
        self._signals.__enter__()
        if callbacks := next(running_fits(), None):  # Keras tells no callback when `fit` raises.
            self._signals.end_with(callbacks, lambda owner: owner in running_fits())
        self._manager.start_clock(self._signals)

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self.epoch, self.batch = epoch, 0

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        # With `steps_per_execution`, several batches have passed.
        self.step += batch + 1 - self.batch
        self.batch = batch + 1
        watchdog.at_step(self.step)
        watchdog.progressed()
        current().finish_saving(wait=False)
        if self._signals.received():
            self.on_train_end()
        elif self._manager.is_due(self.step):
            self._save_if_new(background=self._background)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self.epoch, self.batch = epoch + 1, 0
        # A checkpoint of the epoch's last batch is written again, or a resume would repeat the epoch.
        if self._saves_every_epoch or self._manager.saved == (self.step, epoch):
            self._save_if_new(current().comm.on_first(lambda: self._metrics_in(logs or {})))

    def on_train_end(self, logs: _Logs = None) -> None:
        api.wait_for_save()
        if self._manager.saved != (self.step, self.epoch):
            self._save_if_new()
        elif current().comm.on_first(self._weights_have_changed):
            # The step's first checkpoint stays, since the epoch's metrics are of its weights.
            self._save(may_replace=False)
        self._signals.__exit__(None, None, None)

    def _metrics_in(self, logs: dict[str, object]) -> dict[str, float]:
        """Returns the finite numbers of Keras's logs, which must have the metric of `keep_best`."""
        if self._policy.metric and self._policy.metric not in logs:
            raise DenseDemoError(
                f"keep_best is {self._policy.keep_best!r}; fit logs {', '.join(logs)}."
            )
        return {n: v for n, v in logs.items() if isinstance(v, float) and math.isfinite(v)}

    def _weights_have_changed(self) -> bool:
        """Returns whether the newest checkpoint lacks the dense weights that the model has now.

        After the last epoch, Keras puts in those of `use_ema`, and `EarlyStopping` the best ones.
        """
        newest = self._manager.newest
        if not (newest and folder.exists(newest)):
            return True
        saved = Checkpoint.open(newest).arrays("weights/")
        pairs = zip(saved, dense_weights(self.model).values(), strict=False)
        return not all(np.array_equal(array, weight.numpy()) for (_, array), weight in pairs)

    def _save_if_new(
        self, metrics: dict[str, float] | None = None, background: bool = False
    ) -> None:
        if (self.step, self.epoch) != self._manager.saved:
            self._save(metrics, background)

    def _save(
        self,
        metrics: dict[str, float] | None = None,
        background: bool = False,
        may_replace: bool = True,
    ) -> None:
        model = self.model
        position = (self.step, self.epoch)
        rates = [self._compiled_rate, _plain_rate(model)]
        extra = {"epoch": self.epoch, "batch": self.batch, "learning_rates": rates}
        notes = current().comm.collectively(
            lambda: api.notes_for(model, model.optimizer, self._policy, metrics, extra)
        )
        self._manager.save(
            model, model.optimizer, position, notes, {}, background, may_replace=may_replace
        )


def _plain_rate(model: keras.Model) -> float | None:
    """Returns the optimizer's learning rate, or None for a schedule, which follows from the step."""
    rate = model.optimizer.get_config()["learning_rate"]
    return rate if isinstance(rate, float) else None
