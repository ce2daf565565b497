"""Evaluation during a run, and stopping at a target."""

from dataclasses import dataclass

import numpy as np

from densedemo.embedding.engine import active_engine
from densedemo.errors import SharedError
from densedemo.training.metrics import ClickMetrics, RankingMetrics
from densedemo.training.reader import BatchSource
from densedemo.training.trainer import Trainer


def new_metrics(reader: BatchSource) -> ClickMetrics | RankingMetrics:
    group = reader.batches.eval_group
    return RankingMetrics(group) if group > 1 else ClickMetrics()


def evaluate(trainer: Trainer, reader: BatchSource, batch_size: int | None) -> dict[str, float]:
    metrics, finite = new_metrics(reader), True
    for logits, labels, weights in trainer.predict(reader.evaluation(batch_size)):
        metrics.update(labels, logits, weights)
        finite &= bool(np.isfinite(logits).all())
    if not all(active_engine().cluster.gather(lambda: finite)):
        raise SharedError("the evaluation loss is not finite. Lower --learning_rate.")
    return metrics.result()


@dataclass(frozen=True)
class Target:
    metric: str
    value: float

    def check(self, reader: BatchSource) -> None:
        names = new_metrics(reader).names
        if self.metric not in names:
            raise SharedError(
                f"--target_metric names {self.metric!r}, but this data gives {', '.join(names)}."
            )

    def met_by(self, metrics: dict[str, float]) -> bool:
        reached = metrics[self.metric]
        return reached <= self.value if self.metric == "logloss" else reached >= self.value
