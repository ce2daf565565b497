"""The training step where other code runs the tape: Keras under `fit`, or a program's own loop."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from densedemo import plugins
from densedemo.arrays import Tensor
from densedemo.embedding import checks, phases
from densedemo.embedding.context import Context
from densedemo.errors import DenseDemoError
from densedemo.training.step.gradients import TapeGradients
from densedemo.training.step.statistics import Statistics
from densedemo.training.step.update import Update


def check_supported(context: Context) -> None:
    """Refuses a job that only `Trainer` can train."""
    for plugin in plugins.installed():
        plugin.check_external_tape(context.engine)
    if len(context.comm.local_ranks) > 1 or tf.distribute.has_strategy():
        raise DenseDemoError(
            "model.fit and optimizer.apply cannot train sharded tables under a tf.distribute "
            "strategy. Use densedemo.Trainer, or launch a process for each device."
        )


def check_not_nested(context: Context) -> None:
    """Refuses a `train_step` whose graph hides its loss and its batch from the step that calls it."""
    if context.process_count > 1 and context.keras.is_nested_in_step():
        raise DenseDemoError(
            "on several workers, a train_step must not be a tf.function of its own. fit makes it one."
        )


def finish_own_step(
    context: Context,
    update: Update,
    gradients: Sequence[Tensor | None],
    variables: Sequence[keras.Variable],
) -> None:
    """Finishes a step of a program's own loop, in which only the lookups tell the size of the batch."""
    taped = TapeGradients.of(context.engine, gradients, variables)
    check_not_nested(context)
    samples = (
        taped.lookups[0].forward.samples
        if taped.lookups
        else context.forward_passes.latest_samples()
    )
    with context.comm.on_host():
        weight = tf.cast(1 if samples is None else samples, tf.float32)
    finish_step(update, taped, weight)


def finish_step(
    update: Update,
    taped: TapeGradients,
    weight: Tensor,
    statistics: Statistics | None = None,
    samples: Tensor | None = None,
    deferred_checks: Sequence[checks.Check] = (),
) -> list[tf.Operation]:
    """Applies the gradients of this worker's mean loss, and raises if the step has failed.

    In a graph it returns the ops that will raise.

    Args:
        weight: what this worker's gradients count for in the mean, which is usually its samples.
        statistics, samples: what the forward pass has changed in the model, and on how many samples.
        deferred_checks: those that the forward pass has left for the optimizer to raise.
    """
    engine, comm = update.engine, update.engine.comm
    if assertions := checks.enforced_so_far():
        # Every update depends on the weight, so none can start before these have passed.
        with comm.on_host(), tf.control_dependencies(assertions):
            weight = tf.identity(weight)
    if comm.size == 1 and not update.accumulator:  # The gradients are those of the mean already.
        with comm.on_host():
            has_samples = tf.sign(weight)
        gradients = taped.send_to_owners(engine, has_samples)
    else:
        gradients = taped.send_to_owners(engine, weight, factor=weight)
    with checks.collected(list(deferred_checks)) as step_checks:
        worker = update.reduce(gradients, statistics.changes(samples) if statistics else {})
    with phases.noting_effects() as effects:
        update.apply([worker], statistics)
    with comm.on_host():
        return checks.enforce_after(step_checks, effects)
