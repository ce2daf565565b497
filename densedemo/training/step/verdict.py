"""Decides whether a step is taken, from a summary of the step that is summed over all workers.

The decision is made where the gradients are, so that a GPU goes on to the update without the host. The
host learns the decision and the summary together, from the step's one copy back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.embedding.table import Table
from densedemo.kernels.interface import VERDICT_FIELDS, Kernels, StepChecks
from densedemo.kernels.shard import Refusal
from densedemo.training.step.gradients import Gradients
from densedemo.training.step.loss_scale import LossScale


class Flags(NamedTuple):
    """What a process tells the others in a step. Each comes back true if it is so for any process."""

    active: bool = True  # It has a batch.
    failed: bool = False  # Its input has raised, which stops the step.
    is_behind: bool = False  # It could not stage the keys of its next batch.


class Summary:
    """One worker's numbers for the verdict, in the order that `StepChecks` wants.

    Attributes:
        on_device: the loss, those of the tasks, the `finiteness` of the rows' gradients, and the
            tables' refusals.
        on_host: one vector of the rest: whether to stop, the samples, `flags` and `fingerprints`.
        totals: how many of all these numbers, from the first, must be finite.
        stops: how many of those that follow stop the step if they are above 0.
    """

    def __init__(
        self,
        comm: Communicator,
        gradients: Gradients,
        flags: Tensor | None,
        fingerprints: Tensor | None,
    ) -> None:
        rows = gradients.rows
        self.tables = [table for lookup in rows for table in lookup.tables]
        finiteness = [lookup.finiteness for lookup in rows]
        self.tasks = list(gradients.task_losses)
        losses = [gradients.loss, *gradients.task_losses.values()]
        self.on_device = [*losses, *finiteness, *(lookup.refusals for lookup in rows)]
        with comm.on_host():
            stop = 0.0 if flags is None else Flags(*tf.unstack(flags)).failed
            flags = tf.constant([], tf.float32) if flags is None else flags
            last = tf.zeros([0]) if fingerprints is None else tf.reshape(fingerprints, [-1])
            self.on_host = tf.concat([[stop, gradients.samples], flags, last], axis=0)
        self.totals = len(losses) + len(rows)
        self.stops = len(Refusal) * len(self.tables) + 1
        self.flag_count = flags.shape[0]
        self.size = self.totals + self.stops + 1 + self.flag_count + last.shape[0]


@dataclass(frozen=True)
class Verdict:
    """What all workers alike conclude of a step. Its tensors are in host memory, but for `device_scale`.

    Attributes:
        scale: turns the summed gradients into those of the mean loss. It is 0 to skip the step.
        device_scale: the same number, beside the dense layers.
        overflowed: whether some gradient is not finite.
        is_sound: whether the step has samples and no error. Loss scaling may still skip it.
        squares: the sum of the squares of the summed dense gradients.
        samples, loss, task_losses, flags: the sums of the workers' own.
    """

    scale: Tensor
    device_scale: Tensor
    overflowed: Tensor
    is_sound: Tensor
    squares: Tensor
    samples: Tensor
    loss: Tensor
    task_losses: dict[str, Tensor]
    flags: Tensor


def judge(
    comm: Communicator,
    kernels: Kernels,
    layout: Summary,
    summed: Tensor,
    gradients: Sequence[Tensor],
    earlier: Sequence[checks.Check],
    *,
    loss_factor: Tensor | float,
    loss_scale: LossScale | None,
    step: keras.Variable,
) -> Verdict:
    """Returns the verdict, given the sum of all workers' summaries and the step's earlier checks.

    It reports a table that has no room, and numbers that no smaller loss scale can make finite.
    """
    on_host = [check.failed for check in earlier if comm.is_on_host(check.failed)]
    on_device = [check.failed for check in earlier if not comm.is_on_host(check.failed)]
    with comm.on_host():
        halted = tf.reduce_any(tf.concat([[False], *on_host], axis=0))
    device_scale, verdict = kernels.check_step(
        StepChecks(gradients, on_device, summed, layout.totals, layout.stops, halted, loss_factor)
    )
    with comm.on_host():
        probe_count, refusal_count = layout.totals - 1, layout.stops - 1
        sizes = [VERDICT_FIELDS, 1, probe_count, refusal_count, 1, 1, layout.flag_count, -1]
        fields, loss, further, refusals, _, samples, flags, _ = tf.split(verdict, sizes)
        scale, overflowed, stopped, squares = tf.unstack(fields, VERDICT_FIELDS)
        task_losses = dict(zip(layout.tasks, tf.unstack(further, probe_count), strict=False))
        loss, samples = loss[0], samples[0]
        overflowed = overflowed > 0
        fatal = overflowed & ~loss_scale.can_shrink() if loss_scale else overflowed
        fatal = (fatal | ~tf.math.is_finite(loss)) & (samples > 0)
        _report(layout.tables, refusals, fatal, step)
        is_sound = tf.equal(stopped, 0) & ~fatal & (samples > 0)
    return Verdict(
        scale, device_scale, overflowed, is_sound, squares, samples, loss, task_losses, flags
    )


def _report(tables: Sequence[Table], refusals: Tensor, fatal: Tensor, step: keras.Variable) -> None:
    problems = [checks.Problem(checks.refusal(t, reason)) for t in tables for reason in Refusal]
    steps = tf.fill([len(problems) + 1], tf.cast(step, tf.int64))
    checks.report(tf.concat([refusals > 0, [fatal]], axis=0), [*problems, checks.NOT_FINITE], steps)
