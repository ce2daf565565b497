"""Evaluation during a run, and stopping at a target."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from densedemo.embedding.engines.base import active_engine
from densedemo.errors import DivergedError, SharedError
from densedemo.training.config import RunConfig
from densedemo.training.inputs.reader import BatchSource
from densedemo.training.metrics import ClickMetrics, RankingMetrics
from densedemo.training.trainer import Trainer


def new_metrics(reader: BatchSource) -> ClickMetrics | RankingMetrics:
    group = reader.batches.eval_group
    return RankingMetrics(group) if group > 1 else ClickMetrics()


def check_evaluation_flags(config: RunConfig, reader: BatchSource) -> None:
    target, names = config.train.target_metric, new_metrics(reader).names
    metrics = {"target_metric": target and target[0], "keep_best": config.checkpoints.keep_best}
    for flag, value in (metrics | {"eval_every": config.train.eval_every}).items():
        if value and not reader.eval_samples:
            raise SharedError(
                f"--{flag} needs samples to evaluate on. Give --eval_filename or --eval_fraction."
            )
        if value and flag in metrics and value not in names:
            raise SharedError(f"--{flag} names {value!r}, but this data gives {', '.join(names)}.")


def evaluate(trainer: Trainer, reader: BatchSource, batches: Iterable[Any]) -> dict[str, float]:
    metrics, finite = new_metrics(reader), True
    for logits, labels, weights in trainer.predict(batches):
        metrics.update(labels, logits, weights)
        finite &= bool(np.isfinite(logits).all())
    if not all(active_engine().cluster.gather(lambda: finite)):
        raise DivergedError("the evaluation loss is not finite. Lower --learning_rate.")
    return metrics.result()


@dataclass(frozen=True)
class Target:
    metric: str
    value: float

    def met_by(self, metrics: dict[str, float]) -> bool:
        reached = metrics[self.metric]
        return reached <= self.value if self.metric == "logloss" else reached >= self.value
