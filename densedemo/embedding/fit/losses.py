"""Weighs the terms of a worker's loss, so that all workers' add up to the loss of the whole batch.

Gradients and logs are averaged over the workers by their samples, which is right for a mean over
samples. A sum, or a mean over sample weights or unmasked positions, is first multiplied by a factor.
"""

import warnings
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.embedding.step import probe
from densedemo.errors import DenseDemoError

_KINDS = {"sum_over_batch_size": "mean", None: "none"}  # the other reductions keep their names
_UNEQUAL_OUTPUTS = checks.Problem(
    "the model's outputs have different masks, lengths or sample weights, so their means cannot be "
    "joined over workers or micro-batches. Give every loss reduction='sum', and scale with loss_weights."
)
_ONE_NUMBER_A_BATCH = (
    "the loss is one number for the batch before Keras weighs and reduces it, which cannot be joined "
    "over workers or micro-batches. Give outputs the shape [samples, 1], and let a loss of your own "
    "return a value for each sample."
)
_METRICS_BY_BATCH = (
    "An output has the shape [samples], so metrics such as mae count each worker's batch as one sample, "
    "and depend on the number of workers. Give it the shape [samples, 1]."
)
_UNSEEN_LOSS = (
    "This model's own step computes a loss that was not compiled, so it is taken for a mean over the "
    "samples. If it is a sum or a weighted mean, pass it to compile and call self.compute_loss."
)


@dataclass(frozen=True)
class Terms:
    reduction: str  # of the compiled loss: "mean", "mean_with_sample_weight", "sum" or "none"
    summed_penalties: list[bool]  # for those of `model.losses` that come from the call
    heeds_masks: bool = True  # a user's own compute_loss may take a mean over masked items too

    @property
    def is_summed(self) -> bool:
        return self.reduction in ("sum", "none")  # the tape sums what is not reduced


# By the model's first metric, which `compile` makes anew; then by the kind of step.
_known: WeakKeyDictionary[Any, dict[tuple[bool, int], Terms]] = WeakKeyDictionary()


class JobLoss:
    """For one step, once the loss has been computed. Creating it may be a collective.

    Attributes:
        is_plain: whether all terms are means over samples, and need no factor.
        weight: what this worker's part counts for in the average, over micro-batches too.
        logged_weight: and in the logs.
    """

    def __init__(
        self,
        comm: Communicator,
        model: keras.Model,
        batch: tuple[Any, Any, Any],
        outputs: Any,
        samples: tf.Tensor,
        training: bool,
    ) -> None:
        count = probe.count_penalties(model, model.losses)
        self._penalties = [tf.cast(tf.reduce_sum(term), tf.float32) for term in model.losses]
        known = _known.setdefault(model.metrics[0], {})
        if (training, count) not in known:
            known[training, count] = _terms_of(model, batch, outputs, training, count)
        self._terms = terms = known[training, count]
        divisors = _divisors(terms, outputs, batch[2])
        self.is_plain = not (divisors or terms.is_summed or any(terms.summed_penalties))
        self.weight = self.logged_weight = samples
        self._is_uniform = self.is_plain
        self._of_compiled = self._of_sums = tf.constant(1.0)
        if not self.is_plain:
            self._weigh(comm, samples, divisors)

    def _weigh(self, comm: Communicator, samples: tf.Tensor, divisors: list[tf.Tensor]) -> None:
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
        if self.is_plain:
            return loss
        if micro_batches > 1 and not self._is_uniform:
            raise DenseDemoError(ACCUMULATES_MIXED_TERMS)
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
        for i, penalty in enumerate(self._penalties):
            joined += penalty * (
                (self._of_sums * micro_batches if summed.get(i) else 1.0) - of_compiled
            )
        return joined


ACCUMULATES_MIXED_TERMS = (
    "gradient_accumulation_steps cannot join micro-batches whose loss and penalties are reduced "
    "differently. Make all of them means over the samples, or use a larger batch."
)


def _terms_of(
    model: keras.Model, batch: Any, outputs: Any, training: bool, penalties: int
) -> Terms:
    losses = [loss for loss in tf.nest.flatten(getattr(model, "loss", None)) if loss is not None]
    stated = [getattr(loss, "reduction", "mean") for loss in losses]
    reductions = {_KINDS.get(name, name) for name in stated} or {"mean"}
    if len(reductions) > 1:
        raise DenseDemoError(
            f"the losses mix the reductions {' and '.join(sorted(reductions))}, which cannot be "
            "joined over workers or micro-batches. Give them one, and scale them with loss_weights."
        )
    (reduction,) = reductions
    if (
        not losses
        and type(model).compute_loss is keras.Model.compute_loss
        and _has_own_step(model, training)
    ):
        warnings.warn(_UNSEEN_LOSS, stacklevel=1)
    if _has_no_last_axis(losses, batch[1], outputs):
        if batch[2] is not None or (reduction != "mean" and tf.nest.is_nested(outputs)):
            raise DenseDemoError(_ONE_NUMBER_A_BATCH)
        if any(metric.name == "compile_metrics" for metric in model.metrics):
            warnings.warn(_METRICS_BY_BATCH, stacklevel=1)
        reduction = "mean"
    # A loss of the user's own may return a sum, whatever its reduction says.
    is_own = type(model).compute_loss is not keras.Model.compute_loss
    is_own |= not all(isinstance(loss, str) or is_stock(loss) for loss in losses)
    names = [f"model.losses[{i}]" for i in range(penalties)]
    names += ["the loss"] * (is_own and reduction == "mean")

    ranks: list[int] = []  # of the loss before Keras weighs and reduces it

    def terms(made_up: Any, _: Any) -> list[Any]:
        x, y, weights = made_up
        outputs = model(x, training=training)
        found = model.losses[:penalties]
        if len(names) > penalties:
            if weights is not None and len(losses) == 1 and not tf.nest.is_nested(outputs):
                unreduced = getattr(losses[0], "call", keras.losses.get(losses[0]))
                ranks.append(len(unreduced(tf.cast(y, outputs.dtype), outputs).shape))
            whole = tf.reduce_sum(model.compute_loss(x, y, outputs, weights))
            found.append(whole - sum(tf.cast(tf.reduce_sum(t), whole.dtype) for t in model.losses))
            found += _divisors(Terms(reduction, []), outputs, weights)[:1]
        return found

    readings = probe.read(model, batch, terms, names) if names else []
    if 0 in ranks:
        raise DenseDemoError(_ONE_NUMBER_A_BATCH)
    if not readings:
        return Terms(reduction, [False] * penalties)
    sums = [readings[i].is_sum(names[i]) for i in range(penalties)]
    if len(names) == penalties:
        return Terms(reduction, sums)
    loss, *divisor = readings[penalties:]
    items = divisor[0].parts if divisor else None
    heeds_masks = loss.is_mean_over(items) or not loss.is_mean_over(None)
    is_sum = loss.is_sum(names[-1], items if heeds_masks else None)
    return Terms("sum" if is_sum else reduction, sums, heeds_masks)


def _has_own_step(model: keras.Model, training: bool) -> bool:
    name = "train_step" if training else "test_step"
    return getattr(type(model), name) is not getattr(keras.Model, name)


def _has_no_last_axis(losses: list[Any], labels: Any, outputs: Any) -> bool:
    """Keras's losses and many of its metrics average over the last axis, which is then the batch's."""
    flat = [[t for t in tf.nest.flatten(each) if tf.is_tensor(t)] for each in (labels, outputs)]
    is_keras = any(isinstance(loss, str) or is_stock(loss) for loss in losses)
    return is_keras and any(
        y.shape.rank == out.shape.rank == 1 for y, out in zip(*flat, strict=False)
    )


def is_stock(loss: Any) -> bool:
    return str(getattr(loss, "__module__", "")).startswith("keras.")


def _divisors(terms: Terms, outputs: Any, sample_weights: Any) -> list[tf.Tensor]:
    """What each output's mean is divided by, unless that is the number of samples for all.

    The workers must agree on whether there are any, so that goes by ranks, and never by sizes.
    """
    if terms.is_summed:
        return []
    outputs = [output for output in tf.nest.flatten(outputs) if tf.is_tensor(output)]
    weights = tf.nest.flatten(sample_weights if terms.reduction != "mean" else None)
    weights = weights if len(weights) == len(outputs) else weights[:1] * len(outputs)
    masks = [getattr(o, "_keras_mask", None) if terms.heeds_masks else None for o in outputs]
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
