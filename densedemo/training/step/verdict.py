"""Decides whether a step is taken, from a summary of the step that is summed over all workers.

The decision is made where the gradients are, so that a GPU goes on to the update without the host. The
host learns the decision and the summary together, from the step's one copy back.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.embedding.lookup.protocol import RowGradients
from densedemo.embedding.table import Table
from densedemo.kernels.interface import VERDICT_FIELDS, Kernels, StepChecks
from densedemo.kernels.shard import Refusal
from densedemo.training.step.loss_scale import LossScale


@dataclass(frozen=True)
class Report:
    """What a worker says of its part of a step. All but the loss is in host memory."""

    samples: tf.Tensor
    loss: tf.Tensor | float = 0.0  # summed over those samples
    halts: tf.Tensor | float = 0.0  # above 0 to stop the step on all workers
    flags: tf.Tensor | Sequence[float] = ()  # a vector for the caller's own use


class Summary:
    """One worker's numbers for the verdict, in the order that `StepChecks` wants.

    Attributes:
        on_device: the loss, the probes of the rows' gradients, and the tables' refusals.
        on_host: the rest, as one vector that ends with `fingerprints`.
    """

    def __init__(
        self,
        comm: Communicator,
        report: Report,
        rows: Sequence[RowGradients],
        fingerprints: tf.Tensor | None,
    ) -> None:
        self.samples = report.samples
        self.tables = [table for each in rows for table in each.tables]
        probes, refusals = [each.probe for each in rows], [each.refusals for each in rows]
        self.on_device = [report.loss, *probes, *refusals]
        with comm.on_host():
            flags = tf.convert_to_tensor(report.flags, tf.float32)
            last = tf.zeros([0]) if fingerprints is None else tf.reshape(fingerprints, [-1])
            self.on_host = tf.concat([[report.halts, report.samples], flags, last], axis=0)
        self.totals, self.stops = 1 + len(rows), len(Refusal) * len(self.tables) + 1
        self.flags = flags.shape[0]
        self.size = self.totals + self.stops + 1 + self.flags + last.shape[0]


@dataclass(frozen=True)
class Verdict:
    """All workers reach the same one. Its tensors are in host memory, but for `device_scale`."""

    scale: tf.Tensor  # from the summed gradients to those of the mean loss; 0 to skip the step
    device_scale: tf.Tensor  # the same, beside the dense layers
    overflowed: tf.Tensor  # whether any gradient is not finite
    # Whether the step has samples and no error. Loss scaling may still skip it.
    is_sound: tf.Tensor
    samples: tf.Tensor
    loss: tf.Tensor
    flags: tf.Tensor


def judge(
    comm: Communicator,
    kernels: Kernels,
    layout: Summary,
    summed: tf.Tensor,
    gradients: Sequence[tf.Tensor],
    found: Sequence[checks.Check],
    *,
    loss_factor: tf.Tensor | float,
    loss_scale: LossScale | None,
    step: tf.Tensor,
) -> Verdict:
    """Takes all workers' summaries as `summed`, and the checks that have been made so far.

    It reports a table with no room, and numbers that no smaller loss scale can make finite.
    """
    on_host = [check.failed for check in found if comm.is_on_host(check.failed)]
    on_device = [check.failed for check in found if not comm.is_on_host(check.failed)]
    with comm.on_host():
        halted = tf.reduce_any(tf.concat([[False], *on_host], axis=0))
    counts = layout.totals, layout.stops
    device_scale, verdict = kernels.check_step(
        StepChecks(gradients, on_device, summed, *counts, halted, loss_factor)
    )
    with comm.on_host():
        sizes = [VERDICT_FIELDS, 1, layout.totals - 1, layout.stops - 1, 1, 1, layout.flags, -1]
        fields, loss, _, refusals, _, samples, flags, _ = tf.split(verdict, sizes)
        scale, overflowed, stopped = tf.unstack(fields, VERDICT_FIELDS)
        loss, samples, overflowed = loss[0], samples[0], overflowed > 0
        fatal = overflowed & ~loss_scale.can_shrink() if loss_scale else overflowed
        fatal = (fatal | ~tf.math.is_finite(loss)) & (samples > 0)
        _report(layout.tables, refusals, fatal, step)
        is_sound = tf.equal(stopped, 0) & ~fatal & (samples > 0)
    return Verdict(scale, device_scale, overflowed, is_sound, samples, loss, flags)


def _report(
    tables: Sequence[Table], refusals: tf.Tensor, fatal: tf.Tensor, step: tf.Tensor
) -> None:
    problems = [checks.Problem(checks.refusal(t, reason)) for t in tables for reason in Refusal]
    steps = tf.fill([len(problems) + 1], tf.cast(step, tf.int64))
    checks.report(tf.concat([refusals > 0, [fatal]], axis=0), [*problems, checks.NOT_FINITE], steps)
