"""Weighs the terms of a worker's loss, so that all workers' add up to the loss of the whole batch.

Gradients and logs are averaged over the workers by their samples, which is right for a mean over
samples. A sum, or a mean over sample weights or unmasked positions, is first multiplied by a factor.
A function of the user's own is computed on the global batch instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import keras
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.errors import DenseDemoError
from densedemo.layers import global_batch
from densedemo.training import penalties
from densedemo.training.losses import (
    ACCUMULATES_MIXED_TERMS,
    ACCUMULATES_ONE_NUMBER,
    Loss,
    is_by_sample,
    is_stock,
    reduction_of,
)

_SUMS = ("sum", "none")  # The tape sums what is not reduced.
_UNEQUAL_OUTPUTS = checks.Problem(
    "the model's outputs have different masks, lengths or sample weights, so their means cannot be "
    "joined over workers or micro-batches. Give every loss reduction='sum', and scale with loss_weights."
)
_ONE_NUMBER_A_BATCH = (
    "the loss is one number for the batch before Keras weighs and reduces it, which cannot be joined "
    "over workers or micro-batches. Give outputs the shape [samples, 1]."
)


@dataclass(frozen=True)
class Terms:
    """What a step's loss consists of. The default is a loss that is the same on every worker.

    Attributes:
        reduction: that of the compiled loss, as `reduction_of` names it.
        divisors: what each output's mean is divided by, unless that is the samples for all.
        penalties: all of `model.losses`.
        summed_penalties: for those of them that the call has added, whether each is a sum.
        of_global_batch: the loss that takes the place of the one which Keras has computed, if any.
    """

    reduction: str = "mean"
    divisors: Sequence[Tensor] = ()
    penalties: Sequence[Tensor] = ()
    summed_penalties: Sequence[bool] = ()
    of_global_batch: Tensor | None = None

    @property
    def is_summed(self) -> bool:
        return self.reduction in _SUMS


class JobLoss:
    """Weighs the loss of one step. Creating it may be a collective.

    Attributes:
        weight: what this worker's part counts for in the average, over micro-batches too.
        logged_weight: what it counts for in the logs.
    """

    def __init__(self, comm: Communicator, terms: Terms, samples: Tensor) -> None:
        self._terms = terms
        self._is_plain = not (terms.divisors or terms.is_summed or any(terms.summed_penalties))
        self.weight = self.logged_weight = samples
        self._is_uniform = self._is_plain  # Whether all terms are reduced alike.
        # These multiply the compiled loss, and a penalty that is summed over the samples.
        self._compiled_factor = self._sum_factor = tf.constant(1.0)
        if not self._is_plain:
            self._weigh(comm, samples)
        if terms.of_global_batch is not None:
            self._compiled_factor = tf.constant(1.0)

    def _weigh(self, comm: Communicator, samples: Tensor) -> None:
        """Sets the factors and the weights, from all workers' samples and divisors."""
        terms = self._terms
        everyone = comm.all_gather(tf.stack([samples, *terms.divisors]))
        totals = tf.reduce_sum(everyone, axis=0)
        shares = tf.math.divide_no_nan(everyone, totals)
        total = totals[0]
        self._sum_factor = tf.math.divide_no_nan(total, samples)
        if terms.reduction == "none":  # Keras logs the mean, but counts each sample n times.
            self.logged_weight = samples * total
        if terms.is_summed:
            self._compiled_factor = self._sum_factor
            self._is_uniform = all(terms.summed_penalties)
            self.weight = tf.math.divide_no_nan(samples, total)
        elif terms.divisors:
            self._compiled_factor = shares[comm.rank(), 1] * self._sum_factor
            self._is_uniform = not terms.summed_penalties
            self.weight = (
                samples * tf.math.divide_no_nan(totals[1], total) if self._is_uniform else samples
            )
            unequal = tf.reduce_any(tf.abs(shares[:, 1:] - shares[:, 1:2]) > 1e-5)
            checks.report(unequal[tf.newaxis], [_UNEQUAL_OUTPUTS])

    def to_minimise(self, loss: Tensor, micro_batches: int) -> Tensor:
        """Returns what this worker must take the gradients of, given the loss that the step computed."""
        loss = loss if self._terms.of_global_batch is None else self._terms.of_global_batch
        if self._is_plain:
            return loss
        if micro_batches > 1 and not self._is_uniform:
            raise DenseDemoError(ACCUMULATES_MIXED_TERMS)
        loss = tf.cast(tf.reduce_sum(loss), tf.float32)
        return self._joined(loss, self._compiled_factor, float(micro_batches))

    def to_log(self, loss: Tensor, with_penalties: bool) -> Tensor:
        """Returns what this worker must log for the whole loss, or without penalties for one output's."""
        factor = 1.0 if self._terms.reduction == "none" else self._compiled_factor
        return self._joined(loss, factor, 1.0) if with_penalties else loss * factor

    def _joined(self, loss: Tensor, factor: Tensor | float, micro_batches: float) -> Tensor:
        """Returns the loss with each term multiplied by its factor.

        Accumulation averages the micro-batches, so sums are also multiplied by their number.
        """
        factor *= micro_batches if self._terms.is_summed else 1.0
        summed = dict(enumerate(self._terms.summed_penalties))
        joined = loss * factor
        for i, penalty in enumerate(self._terms.penalties):
            value = tf.cast(tf.reduce_sum(penalty), tf.float32)
            penalty_factor = self._sum_factor * micro_batches if summed.get(i) else 1.0
            joined += value * (penalty_factor - factor)  # `loss` has the penalty once already.
        return joined


def compiled_terms(
    comm: Communicator,
    model: keras.Model,
    batch: Nest,
    outputs: Nest,
    samples: Tensor,
    accumulates: bool,
    on_global_batch: Callable[[], Tensor],
) -> Terms:
    """Returns the terms of the loss that Keras's own `compute_loss` has just computed.

    `on_global_batch` computes it anew on all workers' samples, as a function of the user's own needs.
    """
    _, y, weights = batch
    losses = _compiled_losses(model)
    are_activity = penalties.are_activity_penalties(model)
    summed = penalties.which_are_sums(comm, model, model.losses, are_activity, samples)
    is_own = not all(map(is_by_sample, losses))
    whole = on_global_batch() if is_own and comm.size > 1 else None
    if is_own and not accumulates:
        return Terms("mean", (), model.losses, summed, whole)
    if is_own and _is_one_number(losses, y, outputs):
        raise DenseDemoError(ACCUMULATES_ONE_NUMBER)
    reduction = _common_reduction(losses)
    if any(map(is_stock, losses)) and lacks_last_axis(y, outputs):
        if weights is not None or (reduction != "mean" and tf.nest.is_nested(outputs)):
            raise DenseDemoError(_ONE_NUMBER_A_BATCH)
        reduction = "mean"
    return Terms(reduction, _divisors(reduction, outputs, weights), model.losses, summed, whole)


def check_own_loss(comm: Communicator, model: keras.Model, loss: Tensor, accumulates: bool) -> None:
    """Refuses a loss from the model's own `compute_loss` or step, unless it is that of the global batch."""
    if comm.size > 1 and not global_batch.is_global(comm, loss):
        raise DenseDemoError(
            f"{type(model).__name__} takes its loss of each worker's own samples, so the result would "
            "depend on the number of workers. Say what each term is: densedemo.global_mean(values, weights) "
            "or densedemo.global_sum(values), also in add_loss and in place of an activity regulariser. "
            "Call Keras's as compute_loss(x, *densedemo.all_gather((y, y_pred, sample_weight)))."
        )
    if accumulates and _common_reduction(_compiled_losses(model)) != "mean":
        raise DenseDemoError(
            "gradient_accumulation_steps takes the loss of a model's own compute_loss or train_step for "
            "a mean over the samples. Give the compiled loss the reduction 'mean', or use a larger batch."
        )


def _compiled_losses(model: keras.Model) -> list[Loss]:
    return [loss for loss in tf.nest.flatten(getattr(model, "loss", None)) if loss is not None]


def _common_reduction(losses: list[Loss]) -> str:
    """Returns the reduction that all losses have, and refuses a mixture."""
    reductions = set(map(reduction_of, losses)) or {"mean"}
    if len(reductions) > 1:
        raise DenseDemoError(
            f"the losses mix the reductions {' and '.join(sorted(reductions))}, which cannot be "
            "joined over workers or micro-batches. Give them one, and scale them with loss_weights."
        )
    return reductions.pop()


def _is_one_number(losses: list[Loss], labels: Nest, outputs: Nest) -> bool:
    """Returns whether some loss may give one number for the batch, before Keras weighs and reduces it."""
    labels, outputs = tf.nest.flatten(labels), tf.nest.flatten(outputs)
    losses = losses * len(outputs) if len(losses) == 1 else losses
    if not len(losses) == len(labels) == len(outputs):
        return True
    return not all(
        getattr(loss, "call", keras.losses.get(loss))(tf.cast(y, out.dtype), out).shape.rank
        for loss, y, out in zip(losses, labels, outputs, strict=True)
        if not is_by_sample(loss)
    )


def lacks_last_axis(labels: Nest, outputs: Nest) -> bool:
    """Returns whether some output and its labels have the shape `[samples]`.

    Keras's losses and many of its metrics average over the last axis, which is then the batch's.
    Where the two have different structures, any labels may belong to any output.
    """
    join = zip if _paths_in(labels) == _paths_in(outputs) else product
    pairs = join(_tensors_in(labels), _tensors_in(outputs))
    return any(y.shape.rank == output.shape.rank == 1 for y, output in pairs)


def _paths_in(values: Nest) -> list[tuple[int | str, ...]]:
    return [path for path, value in keras.tree.flatten_with_path(values) if tf.is_tensor(value)]


def _tensors_in(values: Nest) -> list[Tensor]:
    return [value for value in tf.nest.flatten(values) if tf.is_tensor(value)]


def _divisors(reduction: str, outputs: Nest, sample_weights: Nest) -> list[Tensor]:
    """Returns what each output's mean is divided by, or nothing if that is the samples for all.

    The workers must agree on whether there are any, so that goes by ranks, and never by sizes.
    """
    if reduction in _SUMS:
        return []
    outputs = _tensors_in(outputs)
    weights = tf.nest.flatten(sample_weights if reduction != "mean" else None)
    weights = weights if len(weights) == len(outputs) else weights[:1] * len(outputs)
    masks = list(map(global_batch.mask_of, outputs))
    if all(t is None for t in (*weights, *masks)) and all(o.shape.rank < 3 for o in outputs):
        return []
    return [tf.stop_gradient(divisor) for divisor in map(_divisor, outputs, masks, weights)]


def _divisor(output: Tensor, mask: Tensor | None, weights: Tensor | None) -> Tensor:
    if mask is None and weights is None:
        return tf.cast(tf.size(output[..., :1] if output.shape.rank > 1 else output), tf.float32)
    counted = [tf.cast(t, tf.float32) for t in (mask, weights) if t is not None]
    rank = min(t.shape.rank for t in counted)
    first, *rest = (t[..., 0] if t.shape.rank > rank else t for t in counted)
    return tf.reduce_sum(first * rest[0] if rest else first)
