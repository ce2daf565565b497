"""The collective half of a step: rows' gradients go to their owners, and the rest is all-reduced."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import phases
from densedemo.embedding.engine import Engine
from densedemo.embedding.lookup.protocol import RowGradients
from densedemo.embedding.update.recording import Record
from densedemo.kernels.interface import Kernels
from densedemo.training.step.verdict import Summary


@dataclass(frozen=True)
class WorkerGradients:
    """The gradients of one worker's summed loss."""

    dense: list[tuple[tf.Tensor, Any]]  # gradient and variable
    rows: list[RowGradients]  # for each lookup: from all workers, of the rows that this one owns


@dataclass(frozen=True)
class ReducedGradients(WorkerGradients):
    """One worker's share of a step. All but `rows` is summed over the workers."""

    # The dense gradients again, as float32. A tensor may have those of several weights.
    flat: list[tf.Tensor]
    replicas: list[tf.Tensor]  # for each of `rows` that has a `replicated` part
    statistics: dict[str, tf.Tensor]  # which need not be finite
    summary: tf.Tensor

    def with_replicas(self, engine: Engine) -> "ReducedGradients":
        """`rows` then has the gradients of the replicated tables too."""
        waiting = [each.replicated for each in self.rows if each.replicated]
        added = [part.finish(summed) for part, summed in zip(waiting, self.replicas, strict=True)]
        return replace(self, rows=self.rows + added, replicas=[])


def send_to_owners(
    engine: Engine,
    pairs: Sequence[tuple[Any, Any]],
    records: Sequence[Record],
    factor: tf.Tensor | None = None,
) -> WorkerGradients:
    """Takes the dense gradients with their variables. `factor` multiplies all gradients."""
    dense = [_densify(gradient, variable) for gradient, variable in pairs]
    upstream = [record.gradients for record in records]
    if factor is not None:
        dense, upstream = tf.nest.map_structure(
            lambda g: tf.math.multiply_no_nan(g, tf.cast(factor, g.dtype)), (dense, upstream)
        )
    dense, upstream = phases.mark("vector_exchange", (dense, upstream))
    lookups = [record.forward.result for record in records]
    rows = list(map(engine.lookup.return_gradients, lookups, upstream))
    return WorkerGradients([(g, v) for g, (_, v) in zip(dense, pairs, strict=True)], rows)


def all_reduce(
    comm: Communicator,
    kernels: Kernels,
    own: WorkerGradients,
    summary: Summary,
    statistics: Mapping[str, tf.Tensor],
) -> ReducedGradients:
    """Sums everything in one buffer with a fixed layout, so that a rerun sums in the same order.

    It needs none of the gradients sent to owners, which may still be on their way.
    """
    dense = [gradient for gradient, _ in own.dense]
    replicas = [each.replicated.to_reduce for each in own.rows if each.replicated]
    ring_bytes = 8 * sum(map(_size, dense + replicas)) * (1 - 1 / comm.size)
    sent = _as_floats([*dense, *replicas, *statistics.values(), *summary.on_device])
    sent = phases.mark("all_reduce", sent, lambda: {"all_reduce_bytes": ring_bytes})
    others = [*replicas, *statistics.values()]
    if comm.size == 1:
        summed = kernels.concatenate(sent[len(dense) + len(others) :], summary.on_host)
        summed = phases.mark("embedding_update", tf.ensure_shape(summed, [summary.size]))
        flat = sent[: len(dense)]
    else:
        # Layers that average over the batch have NaN gradients on an empty one.
        with comm.on_host():
            zeroed = len(dense) * tf.cast(tf.equal(summary.samples, 0), tf.int64)
        sizes = [sum(map(_size, dense)), *map(_size, others), summary.size]
        joined = tf.ensure_shape(kernels.concatenate(sent, summary.on_host, zeroed), [sum(sizes)])
        joined = phases.mark("embedding_update", comm.all_reduce(joined))
        gradients, *pieces, summed = tf.split(joined, sizes)
        # The update uses one of these two forms, and a graph drops the other.
        flat, dense = [gradients], _split_like(gradients, dense)
        others = list(map(_shaped_like, pieces, others))
    pairs = [(g, v) for g, (_, v) in zip(dense, own.dense, strict=True)]
    by_name = dict(zip(statistics, others[len(replicas) :], strict=True))
    return ReducedGradients(pairs, own.rows, flat, others[: len(replicas)], by_name, summed)


def sum_over_workers(comm: Communicator, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    if comm.size == 1:
        return tensors
    flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in _as_floats(tensors)], axis=0)
    return _split_like(comm.all_reduce(flat), tensors)


def _size(tensor: tf.Tensor) -> int:
    return math.prod(tensor.shape)


def _as_floats(tensors: Sequence[Any]) -> list[tf.Tensor]:
    return [tf.cast(tensor, tf.float32) for tensor in tensors]


def _shaped_like(flat: tf.Tensor, model: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(flat, model.shape), model.dtype)


def _split_like(flat: tf.Tensor, models: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    pieces = tf.split(flat, list(map(_size, models))) if models else []
    return list(map(_shaped_like, pieces, models))


def _densify(gradient: Any, variable: Any) -> tf.Tensor:
    """Making IndexedSlices dense also sums repeated indices, which Keras optimizers do not."""
    tensor = tf.convert_to_tensor(gradient)
    tensor.set_shape(variable.shape)
    return tensor
