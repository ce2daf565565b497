"""The collective half of a step: rows' gradients go to their owners, and the rest is all-reduced."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import checks, phases
from densedemo.embedding.engines.base import Engine
from densedemo.embedding.request import Refusal, RowGradients
from densedemo.embedding.step.loss_scale import LossScale
from densedemo.embedding.step.recording import Record


@dataclass(frozen=True)
class WorkerGradients:
    """The gradients of one worker's summed loss."""

    dense: list[tuple[tf.Tensor, Any]]  # gradient and variable
    rows: list[RowGradients]  # for each lookup: from all workers, of the rows that this one owns


@dataclass(frozen=True)
class ReducedGradients(WorkerGradients):
    """One worker's share of a step. All but `rows` is summed over the workers."""

    samples: tf.Tensor
    totals: tf.Tensor  # of the numbers that the caller sent along
    extras: dict[str, tf.Tensor]  # and of its tensors, which need not be finite
    refusals: tf.Tensor  # those of `rows`, flattened and joined
    overflowed: tf.Tensor  # whether any gradient is not finite
    replicas: list[tf.Tensor]  # for each of `rows` that has a `to_reduce`

    def with_replicas(self, engine: Engine) -> "ReducedGradients":
        """`rows` then has the gradients of the replicated tables too."""
        waiting = [each for each in self.rows if each.to_reduce is not None]
        added = list(map(engine.replicas_from, waiting, self.replicas))
        refusals = [self.refusals, *(tf.reshape(each.refusals, [-1]) for each in added)]
        return replace(
            self, rows=self.rows + added, refusals=tf.concat(refusals, axis=0), replicas=[]
        )

    def check(self, step: tf.Tensor, loss_scale: LossScale | None) -> None:
        """Reports a table with no room, and numbers that no smaller loss scale can make finite."""
        tables = [table for each in self.rows for table in each.tables]
        problems = [checks.Problem(checks.refusal(t, reason)) for t in tables for reason in Refusal]
        fatal = self.overflowed & ~loss_scale.can_shrink() if loss_scale else self.overflowed
        fatal |= ~tf.math.is_finite(tf.reduce_sum(self.totals))
        steps = tf.fill([len(problems) + 1], tf.cast(step, tf.int64))
        failed = tf.concat([self.refusals > 0, [fatal & (self.samples > 0)]], axis=0)
        checks.report(failed, [*problems, checks.NOT_FINITE], steps)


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
    lookups = [record.forward.lookup for record in records]
    rows = list(map(engine.return_gradients, lookups, upstream))
    return WorkerGradients([(g, v) for g, (_, v) in zip(dense, pairs, strict=True)], rows)


def all_reduce(
    comm: Communicator,
    own: WorkerGradients,
    samples: tf.Tensor,
    numbers: tf.Tensor | None,
    extras: Mapping[str, tf.Tensor],
) -> ReducedGradients:
    """`numbers`, a float32 vector, and `extras` are summed in the same collective.

    It needs none of the gradients sent to owners, which may still be on their way.
    """
    dense, rows = [gradient for gradient, _ in own.dense], own.rows
    # Zero times what is not finite is NaN.
    probe = tf.add_n([0.0 * samples, *(0.0 * each.probe for each in rows)])
    refusals = [tf.reshape(each.refusals, [-1]) for each in rows]
    numbers = tf.zeros([0]) if numbers is None else numbers
    status = tf.concat([[samples, probe], numbers, *refusals], axis=0)
    replicas = [each.to_reduce for each in rows if each.to_reduce is not None]
    ring_bytes = 8 * sum(math.prod(g.shape) for g in dense + replicas) * (1 - 1 / comm.size)
    sent = [*dense, *replicas, status, *extras.values()]
    sent = phases.mark("all_reduce", sent, lambda: {"all_reduce_bytes": ring_bytes})
    received = phases.mark("embedding_update", sum_over_workers(comm, sent))
    end = len(dense) + len(replicas)
    dense, replicas, (status, *others) = (
        received[: len(dense)],
        received[len(dense) : end],
        received[end:],
    )
    reasons = len(Refusal) * sum(len(each.tables) for each in rows)
    samples, probe, totals, refused = tf.split(status, [1, 1, numbers.shape[0], reasons])
    sums = [tf.cast(tf.reduce_sum(tensor), tf.float32) for tensor in (probe, *dense)]
    overflowed = ~tf.math.is_finite(tf.add_n(sums))
    pairs = [(g, v) for g, (_, v) in zip(dense, own.dense, strict=True)]
    extras = dict(zip(extras, others, strict=True))
    return ReducedGradients(pairs, rows, samples[0], totals, extras, refused, overflowed, replicas)


def sum_over_workers(comm: Communicator, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """One buffer with a fixed layout, so that a rerun sums in the same order."""
    if comm.size == 1:
        return tensors
    flat = tf.concat([tf.cast(tf.reshape(t, [-1]), tf.float32) for t in tensors], axis=0)
    pieces = tf.split(comm.all_reduce(flat), [math.prod(tensor.shape) for tensor in tensors])
    return [tf.cast(tf.reshape(p, t.shape), t.dtype) for p, t in zip(pieces, tensors, strict=True)]


def _densify(gradient: Any, variable: Any) -> tf.Tensor:
    """Making IndexedSlices dense also sums repeated indices, which Keras optimizers do not."""
    tensor = tf.convert_to_tensor(gradient)
    tensor.set_shape(variable.shape)
    return tensor
