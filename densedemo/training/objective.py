"""What `Trainer` minimises: a loss over the global batch, plus the model's penalties."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace

import keras
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.comm.base import Communicator
from densedemo.embedding.placeholder import answered_by
from densedemo.errors import DenseDemoError
from densedemo.kernels.compiled.layers import FusedLayers
from densedemo.layers import collectives, global_batch
from densedemo.layers.fusion import twin_of
from densedemo.training import losses, penalties
from densedemo.training.inputs import batches, feeding
from densedemo.training.labels import Labels, Term

_ACCUMULATES_NO_MEAN = (
    "under gradient_accumulation_steps, Trainer takes only a mean over the samples: no mask, and no "
    "reduction 'sum' or 'mean_with_sample_weight'. Use model.fit, or a larger batch."
)


class Objective:
    """Computes a worker's part of the global batch's loss, times the size of that batch.

    The step divides by the size later, because it arrives only with the all-reduce. For a mean over
    samples, the part is the worker's own sum. Any other term is computed on the global batch, and
    multiplied by the worker's samples.
    """

    def __init__(
        self,
        comm: Communicator,
        model: keras.Model,
        forward: Callable[..., Nest],
        labels: Labels,
        accumulates: bool,
    ) -> None:
        self.model = model
        self._comm = comm
        self._forward = forward
        self._labels = labels
        self._accumulates = accumulates
        self._are_activity: list[bool] = []  # For each penalty, if devices share the model.

    def uncompiled(self) -> "Objective":
        """Returns the same objective, which calls the model itself and no compiled twin."""
        twin = copy(self)
        twin._forward = self.model
        return twin

    def prepare(self, x: Nest) -> None:
        """Under MirroredStrategy, learns from a few samples which penalties the model's call adds.

        There the workers take turns inside one model, whose `losses` would mix up theirs.
        """
        if len(self._comm.local_ranks) == 1 or not self._labels.has_loss:
            return
        x = feeding.inputs_for(self.model, batches.rows(x, 0, 2))
        with self._changing_nothing() as scope, answered_by(feeding.shape_only):
            self.model(x, training=True)
            ids = map(id, penalties.of_last_call(self.model))
            is_activity = dict(zip(ids, penalties.are_activity_penalties(self.model), strict=True))
            self._are_activity = [is_activity.get(id(term), False) for term in scope.losses]

    def needs_whole_batch(self, batch: Nest) -> bool:
        """Returns whether one sample's part in the loss depends on others. A few samples will do."""
        x, y, weights = batch
        with (
            self._changing_nothing() as scope,
            answered_by(feeding.shape_only),
            collectives.noting_uses() as uses,
        ):
            outputs = self.model(feeding.inputs_for(self.model, x), training=True)
            terms = self._labels.terms(y, outputs, weights)
            return bool(uses or scope.losses) or not all(map(_is_mean_over_samples, terms))

    def draws_in_a_step(self, x: Nest, seeds: Sequence[keras.Variable]) -> list[int]:
        """Returns how often a training step draws from each of these seeds. A few samples will do."""
        with self._changing_nothing(), answered_by(feeding.shape_only):
            self.model(feeding.inputs_for(self.model, x), training=True)
            after = [int(seed.value[1]) for seed in seeds]
        return [count - int(seed.value[1]) for count, seed in zip(after, seeds, strict=True)]

    def summed(
        self, x: Nest, y: Nest, weights: Nest, samples: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Calls the model on the calling worker's batch of so many samples, and returns its part.

        With several labels, it also returns its part of each one's loss, before `loss_weights`.
        """
        with collectives.accumulating(self._accumulates):
            outputs, added = self._call(x, samples)
        parts, by_label = [], {}
        for term in self._labels.terms(y, outputs, weights):
            if _is_mean_over_samples(term):
                part = _sum_over_samples(term)
            else:
                part = tf.math.multiply_no_nan(self._of_global_batch(term), samples)
            parts.append(part if term.factor == 1 else term.factor * part)
            by_label[term.label or ""] = part
        for penalty in added:
            total = tf.cast(tf.reduce_sum(penalty), tf.float32)
            parts.append(tf.math.multiply_no_nan(total, samples))
        return tf.add_n(parts), by_label if len(by_label) > 1 else {}

    def _call(self, x: Nest, samples: Tensor) -> tuple[Nest, list[Tensor]]:
        """Returns the model's outputs, and its penalties as means over the samples or the global batch's."""
        model = self.model
        if self._are_activity:
            with keras.StatelessScope(collect_losses=True) as scope:
                outputs = self._forward(x, training=True)
            for variable in (*model.variables, *model.metrics_variables):
                if (value := scope.get_current_value(variable)) is not None:
                    variable.assign(value)
            added = [*scope.losses, *model.losses]
            are_activity = self._are_activity
        else:
            outputs = self._forward(x, training=True)
            added = list(model.losses)
            is_divided = self._comm.size > 1 or self._accumulates
            are_activity = penalties.are_activity_penalties(model) if is_divided else []
        are_sums = penalties.which_are_sums(self._comm, model, added, are_activity, samples)
        if self._accumulates and any(are_sums):
            raise DenseDemoError(losses.ACCUMULATES_MIXED_TERMS)
        for i, is_sum in enumerate(are_sums):
            if is_sum:
                added[i] = collectives.global_sum(tf.reshape(added[i], [-1]))
        return outputs, added

    def _of_global_batch(self, term: Term) -> Tensor:
        """Returns a term's value on the global batch, which is the same on every worker."""
        if self._accumulates and term.known is not None:
            raise DenseDemoError(
                f"{term} is sometimes unknown, so its loss is a mean over a count that differs between "
                "micro-batches, and gradient accumulation cannot join them. Use a larger batch."
            )
        if self._accumulates and not _is_plain_mean(term):
            raise DenseDemoError(_ACCUMULATES_NO_MEAN)
        if losses.is_by_sample(term.loss):
            return _reduced(term, _values(term), collectives.global_sum)
        if self._comm.size > 1:
            y, output, weights = collectives.all_gather((term.y, term.output, term.weights))
            term = replace(term, y=y, output=output, weights=weights)

        def compute() -> Tensor:
            with global_batch.seeing_all():
                values = _values(term)
            if values.shape.rank:
                return _reduced(term, values, tf.reduce_sum)
            if self._accumulates:
                raise DenseDemoError(losses.ACCUMULATES_ONE_NUMBER)
            if term.weights is not None:
                raise DenseDemoError(
                    "with sample weights, the loss function must return a value for each sample."
                )
            return values

        # The step in which all processes find that their data has ended has no samples.
        return tf.cond(batches.size_of(term.y) > 0, compute, lambda: tf.zeros([]))

    def _changing_nothing(self) -> keras.StatelessScope:
        regularised = [w for w in self.model.trainable_weights if w.regularizer is not None]
        return keras.StatelessScope([(w, w.value) for w in regularised], collect_losses=True)


def _mask(term: Term) -> Tensor | None:
    """Returns which labels are known, or Keras's mask if it has a value for each of the output's vectors."""
    if term.known is not None:
        return term.known
    mask = global_batch.mask_of(term.output)
    return mask if mask is not None and mask.shape.rank == term.output.shape.rank - 1 else None


def _reduction(term: Term) -> str:
    """Returns the reduction that `Trainer` follows, which takes the mean of what is not reduced."""
    stated = losses.reduction_of(term.loss)
    is_weighted = stated == "mean_with_sample_weight" and term.weights is not None
    return stated if stated == "sum" or is_weighted else "mean"


def _is_plain_mean(term: Term) -> bool:
    return _reduction(term) == "mean" and _mask(term) is None


def _is_mean_over_samples(term: Term) -> bool:
    return losses.is_by_sample(term.loss) and _is_plain_mean(term)


def _unreduced(loss: keras.losses.Loss, y: Nest, prediction: Nest) -> Tensor:
    """Returns a loss's values before any weighing and reduction.

    Keras's losses end in a mean over the last axis, whose gradient makes the host wait for a GPU even
    where that axis has one number. So the two that the built-in models use are taken without it.
    """
    if all(isinstance(t, tf.Tensor) and t.shape[1:] == [1] for t in (y, prediction)):
        if type(loss) is keras.losses.MeanSquaredError:
            return tf.square(prediction - y)
        if type(loss) is keras.losses.BinaryCrossentropy and not loss.label_smoothing:
            if loss.from_logits and not _is_sigmoid(prediction):
                return _log_loss(prediction, y)
            return keras.ops.binary_crossentropy(y, prediction, loss.from_logits)
    return (loss.call if isinstance(loss, keras.losses.Loss) else loss)(y, prediction)


def _is_sigmoid(prediction: Tensor) -> bool:
    """Returns whether Keras's loss would go back to the logits that a sigmoid made this of."""
    is_traced = tf.is_symbolic_tensor(prediction)
    return hasattr(prediction, "_keras_logits") or (is_traced and prediction.op.type == "Sigmoid")


@twin_of(FusedLayers.log_loss)
def _log_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return keras.ops.binary_crossentropy(labels, logits, from_logits=True)


def _values(term: Term) -> Tensor:
    """Returns the loss of each sample, or of each of its outputs. A user's function may give one number."""
    y, prediction = tf.nest.map_structure(lambda t: tf.cast(t, tf.float32), (term.y, term.output))
    if tf.is_tensor(y) and tf.is_tensor(prediction):  # Shapes [n] and [n, 1] would broadcast.
        prediction = prediction[:, tf.newaxis] if prediction.shape.rank == 1 else prediction
        y = y[..., tf.newaxis] if prediction.shape[y.shape.rank :] == [1] else y
        if term.label and term.kind and not y.shape.is_compatible_with(prediction.shape):
            raise DenseDemoError(
                f"{term} has the shape {y.shape}, and its output {prediction.shape}."
            )
    return tf.cast(tf.convert_to_tensor(_unreduced(term.loss, y, prediction)), tf.float32)


def _sum_over_samples(term: Term) -> Tensor:
    """Returns the sum, over this worker's samples, of each one's mean loss."""
    values = _values(term)
    if all(size == 1 for size in values.shape[1:]):
        values = tf.reshape(values, [-1])
    else:
        values = tf.reduce_mean(values, axis=list(range(1, values.shape.rank)))
    if term.weights is not None:
        values *= tf.cast(tf.reshape(term.weights, [-1]), tf.float32)
    return tf.reduce_sum(values)


def _reduced(term: Term, values: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    """Weighs, masks and reduces values as Keras does. `total` sums a tensor over the global batch."""
    mask, reduction, rank = _mask(term), _reduction(term), values.shape.rank
    is_masked = mask is not None and mask.shape.rank <= rank
    counted = collectives.with_rank(mask, rank) if is_masked else 1.0
    weights = counted * (1.0 if term.weights is None else collectives.with_rank(term.weights, rank))
    summed = total(tf.math.multiply_no_nan(values, weights))
    if reduction == "sum":
        return summed
    divisor = counted * tf.ones_like(values) if reduction == "mean" else weights
    return tf.math.divide_no_nan(summed, total(divisor))
