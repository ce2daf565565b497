"""What a run learns from its labels: the model's output, the loss and the metrics."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np

from densedemo.data.reader import Batches
from densedemo.errors import DenseDemoError, DivergedError
from densedemo.runtime.group import ProcessGroup
from densedemo.training.metrics import ClickMetrics, RankingMetrics


@dataclass(frozen=True)
class Task:
    """One label, for which the model gives one logit."""

    loss: keras.losses.Loss
    new_metrics: Callable[[], ClickMetrics | RankingMetrics]

    def check_output(self, model_name: str, output: Any) -> None:
        if tuple(getattr(output, "shape", (0, 0)))[1:] not in ((), (1,)):
            raise DenseDemoError(
                f"the model of {model_name} must give one logit a sample, but gives {output}."
            )

    def evaluate(self, comm: ProcessGroup, predictions: Iterable[Any]) -> dict[str, float]:
        """A collective that takes what `Trainer.predict` yields."""
        metrics, finite = self.new_metrics(), True
        for logits, labels, weights in predictions:
            metrics.update(labels, logits, weights)
            finite &= bool(np.isfinite(logits).all())
        if not all(comm.gather(lambda: finite)):
            raise DivergedError("the evaluation loss is not finite. Lower --learning_rate.")
        return metrics.result(comm)

    def has_reached(self, metrics: dict[str, float], name: str, target: float) -> bool:
        return metrics[name] <= target if name == "logloss" else metrics[name] >= target


def task_for(batches: Batches) -> Task:
    """Ranking, if the data comes in groups to be ranked; else click prediction."""
    group, loss = batches.eval_group, keras.losses.BinaryCrossentropy(from_logits=True)
    return Task(loss, partial(RankingMetrics, group) if group > 1 else ClickMetrics)
