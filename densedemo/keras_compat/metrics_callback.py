"""Exact metrics under `model.fit`."""

from collections.abc import Iterable
from functools import cached_property

import keras

from densedemo.arrays import Nest
from densedemo.errors import DenseDemoError
from densedemo.layers.retrieval import LOG_PROBABILITY
from densedemo.training.inputs.reader import BatchSource
from densedemo.training.metrics.evaluation import Wanted
from densedemo.training.trainer import Trainer


class MetricsCallback(keras.callbacks.Callback):
    """After each epoch, adds the results of `Trainer.evaluate` to Keras's logs, as `val_auc` and so on.

    List it before the callbacks that read them.

    Args:
        data: a `Reader`, for its evaluation samples; or this process's batches, as a list or a dataset.
        metrics, group: as for `Trainer.evaluate`.

    Example:
        model.fit(dataset, callbacks=[densedemo.MetricsCallback(data)])
    """

    def __init__(
        self, data: BatchSource | Iterable[Nest], metrics: Wanted = None, group: str | None = None
    ) -> None:
        super().__init__()
        if hasattr(data, "__next__"):
            raise DenseDemoError(
                "MetricsCallback reads its data after every epoch, and an iterator would be used up. Give "
                "it the Reader itself, a list or a tf.data.Dataset."
            )
        if isinstance(data, tuple) and data and not isinstance(data[0], tuple | list):
            raise DenseDemoError("MetricsCallback takes batches. For a single one, pass [(x, y)].")
        self._data = data
        self._metrics = metrics
        self._group = group

    @cached_property
    def _trainer(self) -> Trainer:
        """One that only evaluates, with the losses that the model was compiled with."""
        loss = self.model.loss
        if isinstance(loss, list | tuple):
            loss = dict(zip(self.model.output_names, loss, strict=True))
        return Trainer(
            self.model, loss=loss.get(LOG_PROBABILITY, loss) if isinstance(loss, dict) else loss
        )

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        results = self._trainer.evaluate(self._data, self._metrics, self._group)
        if logs is not None:
            logs.update({f"val_{name}": value for name, value in results.items()})
