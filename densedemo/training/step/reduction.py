"""The one all-reduce of a training step, which sums all that the workers have in common."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm.base import Communicator
from densedemo.embedding import phases
from densedemo.kernels.interface import Kernels
from densedemo.training.step.gradients import DenseGradients, Gradients, weights_in
from densedemo.training.step.verdict import Summary


@dataclass(frozen=True)
class Sums:
    """What the all-reduce has summed over the workers.

    Attributes:
        flat: the dense gradients again, as float32. One tensor may have those of several weights.
        replicas: the gradients of replicated tables, for each lookup that has such.
        statistics: the changes of moving statistics, which need not be finite.
    """

    dense: DenseGradients
    flat: list[Tensor]
    replicas: list[Tensor]
    statistics: dict[str, Tensor]
    summary: Tensor


def all_reduce(
    comm: Communicator,
    kernels: Kernels,
    gradients: Gradients,
    summary: Summary,
    statistics: Mapping[str, Tensor],
) -> Sums:
    """Sums everything in one buffer with a fixed layout, so that a rerun sums in the same order.

    It needs none of the gradients that were sent to owners, which may still be on their way.
    """
    dense = [gradient for gradient, _ in gradients.dense]
    replicas = [rows.replicated.to_reduce for rows in gradients.rows if rows.replicated]
    others = [*replicas, *statistics.values()]
    ring_bytes = 8 * sum(map(_size, dense + replicas)) * (1 - 1 / comm.size)
    sent = _as_floats([*dense, *others, *summary.on_device])
    sent = phases.mark("all_reduce", sent, lambda: {"all_reduce_bytes": ring_bytes})
    if comm.size == 1:
        summed = kernels.concatenate(sent[len(dense) + len(others) :], summary.on_host)
        summed = phases.mark("embedding_update", tf.ensure_shape(summed, [summary.size]))
        flat = sent[: len(dense)]
    else:
        # Layers that average over the batch have NaN gradients on an empty one.
        with comm.on_host():
            zeroed = len(dense) * tf.cast(tf.equal(gradients.samples, 0), tf.int64)
        sizes = [sum(map(_size, dense)), *map(_size, others), summary.size]
        joined = tf.ensure_shape(kernels.concatenate(sent, summary.on_host, zeroed), [sum(sizes)])
        joined = phases.mark("embedding_update", comm.all_reduce(joined))
        all_dense, *pieces, summed = tf.split(joined, sizes)
        # The update uses one of these two forms, and a graph drops the other.
        flat = [all_dense]
        dense = _split_like(all_dense, dense)
        others = list(map(_shaped_like, pieces, others))
    return Sums(
        dense=list(zip(dense, weights_in(gradients.dense), strict=True)),
        flat=flat,
        replicas=others[: len(replicas)],
        statistics=dict(zip(statistics, others[len(replicas) :], strict=True)),
        summary=summed,
    )


def sum_over_workers(comm: Communicator, tensors: list[Tensor]) -> list[Tensor]:
    """Returns the sums of several tensors, from one all-reduce."""
    if comm.size == 1:
        return tensors
    flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in _as_floats(tensors)], axis=0)
    return _split_like(comm.all_reduce(flat), tensors)


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.shape)


def _as_floats(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tf.cast(tensor, tf.float32) for tensor in tensors]


def _shaped_like(flat: Tensor, template: Tensor) -> Tensor:
    return tf.cast(tf.reshape(flat, template.shape), template.dtype)


def _split_like(flat: Tensor, templates: Sequence[Tensor]) -> list[Tensor]:
    pieces = tf.split(flat, list(map(_size, templates))) if templates else []
    return list(map(_shaped_like, pieces, templates))
