"""What a run learns from its labels: the model's output, the loss and the metrics."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from densedemo.data.reader import Batches
from densedemo.data.schema import Schema
from densedemo.embedding.stand_in import answered_by
from densedemo.errors import DenseDemoError, DivergedError
from densedemo.layers.interaction import stock_ops_only
from densedemo.models import catalog
from densedemo.runtime.group import ProcessGroup
from densedemo.training.inputs import batches, feeding
from densedemo.training.inputs.reader import as_batch
from densedemo.training.metrics import ClickMetrics, RankingMetrics

_KEEPING_VALUES = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "StridedSlice")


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


def drop_final_sigmoid(name: str, model: keras.Model, schema: Schema) -> None:
    """Keras trains such a model rightly, but metrics and scores would apply a second sigmoid."""
    if name in catalog.built_in() or not _ends_in_sigmoid(model, schema):
        return
    last = model.layers[-1] if isinstance(model, keras.Function | keras.Sequential) else None
    if last and getattr(last, "activation", None) is keras.activations.sigmoid:
        last.activation = keras.activations.linear
    if _ends_in_sigmoid(model, schema):
        raise DenseDemoError(
            f"the model of {name} must give a logit, but ends in a sigmoid. Take that off: its "
            "checkpoints stay valid, and probabilities are computed for you."
        )


def _ends_in_sigmoid(model: keras.Model, schema: Schema) -> bool:
    def forward(x: Any) -> Any:
        return model(feeding.inputs_for(model, x), training=False)

    specs = batches.spec_of(as_batch(schema.no_samples())[0])
    with answered_by(feeding.zeros_for), stock_ops_only():
        op = tf.function(forward, autograph=False).get_concrete_function(specs).outputs[0].op
    while op.type in _KEEPING_VALUES:
        op = op.inputs[0].op
    return bool(op.type == "Sigmoid")
