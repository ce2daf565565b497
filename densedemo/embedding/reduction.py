"""The collective half of a step: rows' gradients go to their owners, and the rest is all-reduced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import checks, phases
from densedemo.embedding.anchor import Anchor
from densedemo.embedding.engines.base import Engine
from densedemo.embedding.loss_scale import LossScale
from densedemo.embedding.request import Refusal, RowGradients


@dataclass(frozen=True)
class ReducedGradients:
    """One worker's share of a step. All but `rows` is summed over the workers."""

    dense: list[tuple[tf.Tensor, Any]]  # gradient and variable
    rows: list[RowGradients]  # for each lookup
    samples: tf.Tensor
    totals: tf.Tensor  # of the numbers that the caller sent along
    refusals: tf.Tensor  # those of `rows`, flattened and joined
    overflowed: tf.Tensor  # whether any gradient is not finite

    def check(self, step: tf.Tensor, loss_scale: LossScale | None) -> None:
        """Reports a table with no room, and numbers that no smaller loss scale can make finite."""
        tables = [table for each in self.rows for table in each.tables]
        problems = [checks.Problem(checks.refusal(t, reason)) for t in tables for reason in Refusal]
        fatal = self.overflowed & ~loss_scale.can_shrink() if loss_scale else self.overflowed
        fatal |= ~tf.math.is_finite(tf.reduce_sum(self.totals))
        steps = tf.fill([len(problems) + 1], tf.cast(step, tf.int64))
        failed = tf.concat([self.refusals > 0, [fatal]], axis=0)
        checks.report(failed, [*problems, checks.NOT_FINITE], steps)


def reduce_gradients(
    engine: Engine,
    gradients: Sequence[Any],
    variables: Sequence[Any],
    samples: tf.Tensor | None = None,
    numbers: Sequence[tf.Tensor] = (),
) -> ReducedGradients:
    """With `samples` the gradients are of the worker's summed loss, and without, of its mean.

    `numbers` are float32 scalars to be summed over the workers in the same all-reduce.
    """
    comm = engine.comm
    pairs = [(g, v) for g, v in zip(gradients, variables, strict=True) if g is not None]
    anchors = {id(v): v for _, v in pairs if isinstance(v, Anchor)}.values()
    records = sorted((r for a in anchors for r in a.take_gradients(engine)), key=lambda r: r.number)
    weights = [v for _, v in pairs if not isinstance(v, Anchor)]
    dense = [_densify(g, v) for g, v in pairs if not isinstance(v, Anchor)]
    upstream = [record.gradients for record in records]
    if samples is None:
        samples = tf.constant(1.0)
        if comm.size > 1 and records:  # workers count in proportion to their samples
            samples = tf.cast(records[0].samples, tf.float32)
            dense, upstream = tf.nest.map_structure(
                lambda g: tf.math.multiply_no_nan(g, tf.cast(samples, g.dtype)), (dense, upstream)
            )
    dense, upstream = phases.mark("vector_exchange", (dense, upstream))
    rows = [engine.return_gradients(r.lookup, g) for r, g in zip(records, upstream, strict=True)]

    # Zero times a sum is NaN if any of its terms is not finite.
    probe = tf.add_n([0.0 * samples, *(0.0 * each.total for each in rows)])
    refusals = [tf.reshape(each.refusals, [-1]) for each in rows]
    status = tf.concat([[samples, probe, *numbers], *refusals], axis=0)
    ring_bytes = 8 * sum(math.prod(g.shape) for g in dense) * (1 - 1 / comm.size)
    sent = phases.mark("all_reduce", [*dense, status], lambda: {"all_reduce_bytes": ring_bytes})
    *summed, status = phases.mark("embedding_update", _all_reduce(comm, sent))
    reasons = len(Refusal) * sum(len(each.tables) for each in rows)
    samples, probe, totals, refused = tf.split(status, [1, 1, len(numbers), reasons])
    sums = [tf.cast(tf.reduce_sum(tensor), tf.float32) for tensor in (probe, *summed)]
    overflowed = ~tf.math.is_finite(tf.add_n(sums))
    pairs = list(zip(summed, weights, strict=True))
    return ReducedGradients(pairs, rows, samples[0], totals, refused, overflowed)


def _densify(gradient: Any, variable: Any) -> tf.Tensor:
    """Making IndexedSlices dense also sums repeated indices, which Keras optimizers do not."""
    tensor = tf.convert_to_tensor(gradient)
    tensor.set_shape(variable.shape)
    return tensor


def _all_reduce(comm: Communicator, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """One buffer with a fixed layout, so that a rerun sums in the same order."""
    if comm.size == 1:
        return tensors
    flat = tf.concat([tf.cast(tf.reshape(t, [-1]), tf.float32) for t in tensors], axis=0)
    pieces = tf.split(comm.all_reduce(flat), [math.prod(tensor.shape) for tensor in tensors])
    return [tf.cast(tf.reshape(p, t.shape), t.dtype) for p, t in zip(pieces, tensors, strict=True)]
