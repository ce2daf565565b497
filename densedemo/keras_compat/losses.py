"""Weighs the terms of a worker's loss, so that all workers' add up to the loss of the whole batch.

Gradients and logs are averaged over the workers by their samples, which is right for a mean over
samples. A sum, or a mean over sample weights or unmasked positions, is first multiplied by a factor.
A function of the user's own is computed on the global batch instead.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.errors import DenseDemoError
from densedemo.layers import global_batch
from densedemo.training.step import penalties

_KINDS = {"sum_over_batch_size": "mean", None: "none"}  # the other reductions keep their names
_SUMS = ("sum", "none")  # the tape sums what is not reduced
_UNEQUAL_OUTPUTS = checks.Problem(
    "the model's outputs have different masks, lengths or sample weights, so their means cannot be "
    "joined over workers or micro-batches. Give every loss reduction='sum', and scale with loss_weights."
)
_ONE_NUMBER_A_BATCH = (
    "the loss is one number for the batch before Keras weighs and reduces it, which cannot be joined "
    "over workers or micro-batches. Give outputs the shape [samples, 1]."
)
ACCUMULATES_ONE_NUMBER = (
    "gradient_accumulation_steps cannot join micro-batches whose loss is one number for the batch. Let "
    "each output's loss return a value for each sample, or use a larger batch."
)
_METRICS_BY_BATCH = (
    "An output has the shape [samples], so metrics such as mae count each worker's batch as one sample, "
    "and depend on the number of workers. Give it the shape [samples, 1]."
)
_NOT_BY_SAMPLE = ("dice", "tversky", "circle")  # losses of Keras's that compare or pool samples


@dataclass(frozen=True)
class Terms:
    """What a step's loss consists of. The default is a loss that is the same on every worker."""

    reduction: str = "mean"  # of the compiled loss; or "mean_with_sample_weight", "sum" or "none"
    divisors: Sequence[tf.Tensor] = ()  # of each output's mean, unless all are the samples
    penalties: Sequence[tf.Tensor] = ()  # all of `model.losses`
    summed_penalties: Sequence[bool] = ()  # for those that come from the call
    of_global_batch: tf.Tensor | None = None  # takes the place of the loss that Keras computed

    @property
    def is_summed(self) -> bool:
        return self.reduction in _SUMS


class JobLoss:
    """Weighs the loss of one step. Creating it may be a collective.

    Attributes:
        weight: what this worker's part counts for in the average, over micro-batches too.
        logged_weight: and in the logs.
    """

    def __init__(self, comm: Communicator, terms: Terms, samples: tf.Tensor) -> None:
        self._terms = terms
        self._is_plain = not (terms.divisors or terms.is_summed or any(terms.summed_penalties))
        self.weight = self.logged_weight = samples
        self._is_uniform = self._is_plain
        self._of_compiled = self._of_sums = tf.constant(1.0)
        if not self._is_plain:
            self._weigh(comm, samples, terms.divisors)
        if terms.of_global_batch is not None:
            self._of_compiled = tf.constant(1.0)

    def _weigh(self, comm: Communicator, samples: tf.Tensor, divisors: Sequence[tf.Tensor]) -> None:
        terms, everyone = self._terms, comm.all_gather(tf.stack([samples, *divisors]))
        totals = tf.reduce_sum(everyone, axis=0)
        shares, total = tf.math.divide_no_nan(everyone, totals), totals[0]
        self._of_sums = tf.math.divide_no_nan(total, samples)
        if terms.reduction == "none":  # Keras then logs the mean, but counts each sample n times
            self.logged_weight = samples * total
        if terms.is_summed:
            self._of_compiled = self._of_sums
            self._is_uniform = all(terms.summed_penalties)
            self.weight = tf.math.divide_no_nan(samples, total)
        elif divisors:
            self._of_compiled = shares[comm.rank(), 1] * self._of_sums
            self._is_uniform = not terms.summed_penalties
            self.weight = (
                samples * tf.math.divide_no_nan(totals[1], total) if self._is_uniform else samples
            )
            unequal = tf.reduce_any(tf.abs(shares[:, 1:] - shares[:, 1:2]) > 1e-5)
            checks.report(unequal[tf.newaxis], [_UNEQUAL_OUTPUTS])

    def to_minimise(self, loss: tf.Tensor, micro_batches: int) -> tf.Tensor:
        loss = loss if self._terms.of_global_batch is None else self._terms.of_global_batch
        if self._is_plain:
            return loss
        if micro_batches > 1 and not self._is_uniform:
            raise DenseDemoError(penalties.ACCUMULATES_MIXED_TERMS)
        loss = tf.cast(tf.reduce_sum(loss), tf.float32)
        return self._joined(loss, self._of_compiled, float(micro_batches))

    def to_log(self, loss: tf.Tensor, with_penalties: bool) -> tf.Tensor:
        """Takes the whole loss, or that of one output."""
        factor = 1.0 if self._terms.reduction == "none" else self._of_compiled
        return self._joined(loss, factor, 1.0) if with_penalties else loss * factor

    def _joined(self, loss: tf.Tensor, of_compiled: Any, micro_batches: float) -> tf.Tensor:
        """Accumulation averages the micro-batches, and sums make up for that."""
        of_compiled *= micro_batches if self._terms.is_summed else 1.0
        summed = dict(enumerate(self._terms.summed_penalties))
        joined = loss * of_compiled
        for i, penalty in enumerate(self._terms.penalties):
            joined += tf.cast(tf.reduce_sum(penalty), tf.float32) * (
                (self._of_sums * micro_batches if summed.get(i) else 1.0) - of_compiled
            )
        return joined


def compiled_terms(
    comm: Communicator,
    model: keras.Model,
    batch: tuple[Any, Any, Any],
    outputs: Any,
    samples: tf.Tensor,
    accumulates: bool,
    on_global_batch: Callable[[], tf.Tensor],
) -> Terms:
    """The terms of the loss that Keras's own `compute_loss` has just computed.

    `on_global_batch` computes it anew on all workers' samples, as a function of the user's own needs.
    """
    (_, y, weights), losses = batch, _compiled_losses(model)
    are_activity = penalties.are_activity_penalties(model)
    summed = penalties.which_are_sums(comm, model, model.losses, are_activity, samples)
    is_own = not all(map(goes_by_sample, losses))
    has_no_last_axis = _has_no_last_axis(losses, y, outputs)
    if has_no_last_axis and any(metric.name == "compile_metrics" for metric in model.metrics):
        warnings.warn(_METRICS_BY_BATCH, stacklevel=1)
    whole = on_global_batch() if is_own and comm.size > 1 else None
    if is_own and not accumulates:
        return Terms("mean", (), model.losses, summed, whole)
    if is_own and _is_one_number(losses, y, outputs):
        raise DenseDemoError(ACCUMULATES_ONE_NUMBER)
    reduction = _reduction_of(losses)
    if has_no_last_axis:
        if weights is not None or (reduction != "mean" and tf.nest.is_nested(outputs)):
            raise DenseDemoError(_ONE_NUMBER_A_BATCH)
        reduction = "mean"
    return Terms(reduction, _divisors(reduction, outputs, weights), model.losses, summed, whole)


def check_own_loss(comm: Communicator, model: keras.Model, loss: Any, accumulates: bool) -> None:
    """Refuses a loss from the model's own `compute_loss` or step, unless it is that of the global batch."""
    if comm.size > 1 and not global_batch.is_global(comm, loss):
        raise DenseDemoError(
            f"{type(model).__name__} takes its loss of each worker's own samples, so the result would "
            "depend on the number of workers. Say what each term is: densedemo.global_mean(values, weights) "
            "or densedemo.global_sum(values), also in add_loss and in place of an activity regulariser. "
            "Call Keras's as compute_loss(x, *densedemo.all_gather((y, y_pred, sample_weight)))."
        )
    if accumulates and _reduction_of(_compiled_losses(model)) != "mean":
        raise DenseDemoError(
            "gradient_accumulation_steps takes the loss of a model's own compute_loss or train_step for "
            "a mean over the samples. Give the compiled loss the reduction 'mean', or use a larger batch."
        )


def is_stock(loss: Any) -> bool:
    """Whether it is Keras's own, and so is any function that it wraps."""
    return all(
        str(getattr(each, "__module__", "")).startswith("keras.")
        for each in (loss, getattr(loss, "fn", loss))
    )


def goes_by_sample(loss: Any) -> bool:
    """Whether each sample's loss is known to depend on that sample alone, as with most of Keras's."""
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    is_ours = type(loss).__module__.startswith("densedemo.")
    is_known = isinstance(loss, str) or is_stock(loss) or is_ours
    return is_known and name.lower() not in _NOT_BY_SAMPLE and getattr(loss, "axis", -1) != 0


def _compiled_losses(model: keras.Model) -> list[Any]:
    return [loss for loss in tf.nest.flatten(getattr(model, "loss", None)) if loss is not None]


def _reduction_of(losses: list[Any]) -> str:
    stated = [getattr(loss, "reduction", "mean") for loss in losses]
    reductions = {_KINDS.get(name, name) for name in stated} or {"mean"}
    if len(reductions) > 1:
        raise DenseDemoError(
            f"the losses mix the reductions {' and '.join(sorted(reductions))}, which cannot be "
            "joined over workers or micro-batches. Give them one, and scale them with loss_weights."
        )
    return reductions.pop()


def _is_one_number(losses: list[Any], labels: Any, outputs: Any) -> bool:
    """Whether a loss is not known to give a value for each sample, before Keras weighs and reduces it."""
    labels, outputs = tf.nest.flatten(labels), tf.nest.flatten(outputs)
    losses = losses * len(outputs) if len(losses) == 1 else losses
    if not len(losses) == len(labels) == len(outputs):
        return True
    return not all(
        getattr(loss, "call", keras.losses.get(loss))(tf.cast(y, out.dtype), out).shape.rank
        for loss, y, out in zip(losses, labels, outputs, strict=True)
        if not goes_by_sample(loss)
    )


def _has_no_last_axis(losses: list[Any], labels: Any, outputs: Any) -> bool:
    """Keras's losses and many of its metrics average over the last axis, which is then the batch's."""
    flat = [[t for t in tf.nest.flatten(each) if tf.is_tensor(t)] for each in (labels, outputs)]
    is_keras = any(isinstance(loss, str) or is_stock(loss) for loss in losses)
    return is_keras and any(
        y.shape.rank == out.shape.rank == 1 for y, out in zip(*flat, strict=False)
    )


def _divisors(reduction: str, outputs: Any, sample_weights: Any) -> list[tf.Tensor]:
    """What each output's mean is divided by, unless that is the number of samples for all.

    The workers must agree on whether there are any, so that goes by ranks, and never by sizes.
    """
    if reduction in _SUMS:
        return []
    outputs = [output for output in tf.nest.flatten(outputs) if tf.is_tensor(output)]
    weights = tf.nest.flatten(sample_weights if reduction != "mean" else None)
    weights = weights if len(weights) == len(outputs) else weights[:1] * len(outputs)
    masks = list(map(global_batch.mask_of, outputs))
    if all(each is None for each in (*weights, *masks)) and all(o.shape.rank < 3 for o in outputs):
        return []
    return [tf.stop_gradient(each) for each in map(_divisor, outputs, masks, weights)]


def _divisor(output: Any, mask: Any, weights: Any) -> tf.Tensor:
    if mask is None and weights is None:
        return tf.cast(tf.size(output[..., :1] if output.shape.rank > 1 else output), tf.float32)
    counted = [tf.cast(each, tf.float32) for each in (mask, weights) if each is not None]
    rank = min(each.shape.rank for each in counted)
    first, *rest = (each[..., 0] if each.shape.rank > rank else each for each in counted)
    return tf.reduce_sum(first * rest[0] if rest else first)
