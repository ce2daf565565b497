"""Carries lookups' gradients from the backward pass to the optimizer.

Tables are not Keras weights: under a strategy, Keras would all-reduce their gradients. Instead
each layer has a scalar weight, its anchor, whose custom gradient records what flows into the
layer's outputs. Nothing is updated until the optimizer has all records of a step.
"""

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from densedemo.embedding import pooling
from densedemo.embedding.engines.base import Lookup, Request
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError

_worker = threading.local()  # MirroredStrategy gives each worker a thread
_numbers = itertools.count()


class AnchorMark(keras.constraints.Constraint):
    """Marks an anchor. Only a stock optimizer applies it, and that would leave the tables untrained."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables

    def __call__(self, weight: Any) -> Any:
        raise DenseDemoError(
            "a stock Keras optimizer cannot train sharded tables. Use densedemo.Optimizer, which "
            "takes a Keras optimizer for the dense weights as `dense`."
        )


@dataclass(frozen=True)
class Record:
    mark: AnchorMark
    lookup: Lookup
    gradients: list[tf.Tensor]
    samples: tf.Tensor  # the batch dimension of the layer's first input
    graph: Any


def mark_of(variable: Any) -> AnchorMark | None:
    constraint = getattr(variable, "constraint", None)
    return constraint if isinstance(constraint, AnchorMark) else None


def watch(
    anchor: Any,
    lookup: Lookup,
    requests: Sequence[Request],
    weights: dict[int, tf.Tensor],
    samples: tf.Tensor,
) -> list[tf.Tensor]:
    """The lookup's outputs, tied to the anchor and to the weights (by request) of pooled keys."""
    number = next(_numbers)

    @tf.custom_gradient
    def tie(anchor_value: tf.Tensor, *_: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
        def backward(*upstream: tf.Tensor) -> list[tf.Tensor]:
            gradients = [tf.convert_to_tensor(gradient) for gradient in upstream]
            _pending()[number] = Record(anchor.constraint, lookup, gradients, samples, _graph())
            return [tf.zeros_like(anchor_value), *(gradients[i] for i in weights)]

        return [tf.identity(output) for output in lookup.outputs], backward

    weighted = [_output_of(weights[i], lookup, requests[i], i) for i in weights]
    return list(tie(tf.convert_to_tensor(anchor.value), *weighted))


def take(marks: Sequence[AnchorMark]) -> list[Record]:
    """Removes and returns these layers' records, in the order of their lookups."""
    pending, graph = _pending(), _graph()
    mine = sorted(n for n, record in pending.items() if any(record.mark is m for m in marks))
    records = [record for record in map(pending.pop, mine) if record.graph is graph]
    if any(all(record.mark is not mark for record in records) for mark in marks):
        raise DenseDemoError(
            "the gradients of an Embedding layer did not reach the optimizer. The model's call, "
            "tape.gradient and optimizer.apply must be in the same tf.function, with no nested "
            "tf.function, tf.cond or LossScaleOptimizer between them."
        )
    return records


def _output_of(weights: tf.Tensor, lookup: Lookup, request: Request, i: int) -> tf.Tensor:
    """Output i as a function of its weights alone, so that their gradient costs only if it is asked for."""

    @tf.custom_gradient
    def output(_: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def backward(gradient: tf.Tensor) -> tf.Tensor:
            factors = None if request.combiner == "sum" else lookup.bag_factors(request)
            vectors = lookup.unpooled(i)
            return pooling.weight_gradient(request, vectors, lookup.outputs[i], gradient, factors)

        return tf.identity(lookup.outputs[i]), backward

    return output(weights)


def _pending() -> dict[int, Record]:
    records: dict[int, Record] = _worker.__dict__.setdefault("records", {})
    return records


def _graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
