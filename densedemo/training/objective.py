"""What `Trainer` minimises: a loss over the global batch, plus the model's penalties."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding.placeholder import answered_by
from densedemo.errors import DenseDemoError
from densedemo.keras_compat.losses import ACCUMULATES_ONE_NUMBER, goes_by_sample
from densedemo.layers import collectives, global_batch
from densedemo.training.inputs import batches, feeding
from densedemo.training.labels import Labels, Term
from densedemo.training.step import penalties

_ACCUMULATES_NO_MEAN = (
    "under gradient_accumulation_steps, Trainer takes only a mean over the samples: no mask, and no "
    "reduction 'sum' or 'mean_with_sample_weight'. Use model.fit, or a larger batch."
)


class Objective:
    """Gives a worker's part of the loss times the global batch size, which arrives with the all-reduce.

    For a mean over samples that is the worker's own sum. Any other term is computed of the global batch, and
    multiplied by the worker's samples.
    """

    def __init__(
        self, comm: Communicator, model: keras.Model, labels: Labels, micro_batches: int
    ) -> None:
        self._comm, self._model, self._labels = comm, model, labels
        self._accumulates = micro_batches > 1
        self._are_activity: list[bool] = []  # of each penalty, where devices share the model

    def prepare(self, x: Any) -> None:
        """Takes a few samples.

        MirroredStrategy's workers take turns inside one model, whose `losses` would mix them up.
        """
        if len(self._comm.local_ranks) > 1:
            with self._changing_nothing() as scope, answered_by(feeding.shape_only):
                self._model(x, training=True)
                terms = map(id, penalties.of_last_call(self._model))
                kinds = dict(zip(terms, penalties.are_activity_penalties(self._model), strict=True))
                self._are_activity = [kinds.get(id(term), False) for term in scope.losses]

    def needs_whole_batch(self, x: Any, y: Any, weights: Any) -> bool:
        """Whether one sample's part in the loss depends on others. Takes a few samples."""
        with (
            self._changing_nothing() as scope,
            answered_by(feeding.shape_only),
            collectives.noting_uses() as uses,
        ):
            terms = self._labels.terms(y, self._model(x, training=True), weights)
            return bool(uses or scope.losses) or not all(map(_is_mean_over_samples, terms))

    def summed(
        self, forward: Callable[..., Any], x: Any, y: Any, weights: Any, samples: tf.Tensor
    ) -> tf.Tensor:
        """Calls the model, and returns the calling worker's part."""
        with collectives.accumulating(self._accumulates):
            outputs, added = self._call(forward, x, samples)
        parts = []
        for term in self._labels.terms(y, outputs, weights):
            if _is_mean_over_samples(term):
                part = _sum(term)
            else:
                part = tf.math.multiply_no_nan(self._of_global_batch(term), samples)
            parts.append(part if term.factor == 1 else term.factor * part)
        for penalty in added:
            total = tf.cast(tf.reduce_sum(penalty), tf.float32)
            parts.append(tf.math.multiply_no_nan(total, samples))
        return tf.add_n(parts)

    def _call(
        self, forward: Callable[..., Any], x: Any, samples: tf.Tensor
    ) -> tuple[Any, list[Any]]:
        """The model's outputs, and its penalties as means over the samples or as the global batch's."""
        model = self._model
        if self._are_activity:
            with keras.StatelessScope(collect_losses=True) as scope:
                outputs = forward(x, training=True)
            for variable in (*model.variables, *model.metrics_variables):
                if (value := scope.get_current_value(variable)) is not None:
                    variable.assign(value)
            added, are_activity = [*scope.losses, *model.losses], self._are_activity
        else:
            outputs, added = forward(x, training=True), list(model.losses)
            is_divided = self._comm.size > 1 or self._accumulates
            are_activity = penalties.are_activity_penalties(model) if is_divided else []
        are_sums = penalties.which_are_sums(self._comm, model, added, are_activity, samples)
        for i in (i for i, is_sum in enumerate(are_sums) if is_sum):
            if self._accumulates:
                raise DenseDemoError(penalties.ACCUMULATES_MIXED_TERMS)
            added[i] = collectives.global_sum(tf.reshape(added[i], [-1]))
        return outputs, added

    def _of_global_batch(self, term: Term) -> tf.Tensor:
        if self._accumulates and not _is_plainly_reduced(term):
            raise DenseDemoError(_ACCUMULATES_NO_MEAN)
        if goes_by_sample(term.loss):
            return _reduced(term, _values(term), collectives.global_sum)
        if self._comm.size > 1:
            y, output, weights = collectives.all_gather((term.y, term.output, term.weights))
            term = replace(term, y=y, output=output, weights=weights)

        def compute() -> tf.Tensor:
            with global_batch.seeing_all():
                values = _values(term)
            if values.shape.rank:
                return _reduced(term, values, tf.reduce_sum)
            if self._accumulates:
                raise DenseDemoError(ACCUMULATES_ONE_NUMBER)
            if term.weights is not None:
                raise DenseDemoError(
                    "with sample weights, the loss function must return a value for each sample."
                )
            return values

        # The step in which all processes find that their data has ended has no samples.
        return tf.cond(batches.size_of(term.y) > 0, compute, lambda: tf.zeros([]))

    def _changing_nothing(self) -> keras.StatelessScope:
        regularised = [w for w in self._model.trainable_weights if w.regularizer is not None]
        return keras.StatelessScope([(w, w.value) for w in regularised], collect_losses=True)


def _mask(term: Term) -> Any:
    """Keras's mask of the output, if it has a value for each of the output's vectors."""
    mask = global_batch.mask_of(term.output)
    return mask if mask is not None and mask.shape.rank == term.output.shape.rank - 1 else None


def _reduction(term: Term) -> str:
    stated = str(getattr(term.loss, "reduction", None))
    is_weighted = stated == "mean_with_sample_weight" and term.weights is not None
    return stated if stated == "sum" or is_weighted else "mean"


def _is_plainly_reduced(term: Term) -> bool:
    return _reduction(term) == "mean" and _mask(term) is None


def _is_mean_over_samples(term: Term) -> bool:
    return goes_by_sample(term.loss) and _is_plainly_reduced(term)


def _unreduced(loss: Any, y: Any, prediction: Any) -> Any:
    """Keras's losses end in a mean over the last axis, whose gradient makes the host wait for a GPU even
    where that axis has one number. So the two that the built-in models use are taken without it.
    """
    if all(isinstance(each, tf.Tensor) and each.shape[1:] == [1] for each in (y, prediction)):
        if type(loss) is keras.losses.MeanSquaredError:
            return tf.square(prediction - y)
        if type(loss) is keras.losses.BinaryCrossentropy and not loss.label_smoothing:
            return keras.ops.binary_crossentropy(y, prediction, loss.from_logits)
    return (loss.call if isinstance(loss, keras.losses.Loss) else loss)(y, prediction)


def _values(term: Term) -> tf.Tensor:
    """The loss of each sample, or of each of its outputs. A user's function may give one number."""
    y, prediction = tf.nest.map_structure(lambda t: tf.cast(t, tf.float32), (term.y, term.output))
    if tf.is_tensor(y) and tf.is_tensor(prediction):  # [n] against [n, 1] would broadcast
        prediction = prediction[:, tf.newaxis] if prediction.shape.rank == 1 else prediction
        y = y[..., tf.newaxis] if prediction.shape[y.shape.rank :] == [1] else y
        if term.label and term.kind and not y.shape.is_compatible_with(prediction.shape):
            raise DenseDemoError(
                f"{term} has the shape {y.shape}, and its output {prediction.shape}."
            )
    return tf.cast(tf.convert_to_tensor(_unreduced(term.loss, y, prediction)), tf.float32)


def _sum(term: Term) -> tf.Tensor:
    """The sum over this worker's samples, of each one's mean loss."""
    losses = _values(term)
    if all(size == 1 for size in losses.shape[1:]):
        losses = tf.reshape(losses, [-1])
    else:
        losses = tf.reduce_mean(losses, axis=list(range(1, losses.shape.rank)))
    if term.weights is not None:
        losses *= tf.cast(tf.reshape(term.weights, [-1]), tf.float32)
    return tf.reduce_sum(losses)


def _reduced(term: Term, values: tf.Tensor, total: Callable[[Any], tf.Tensor]) -> tf.Tensor:
    """Weighs, masks and reduces as Keras does. `total` sums a tensor over the global batch."""
    mask, reduction, rank = _mask(term), _reduction(term), values.shape.rank
    is_masked = mask is not None and mask.shape.rank <= rank
    counted = collectives.with_rank(mask, rank) if is_masked else 1.0
    weights = counted * (1.0 if term.weights is None else collectives.with_rank(term.weights, rank))
    summed = total(tf.math.multiply_no_nan(values, weights))
    if reduction == "sum":
        return summed
    divisor = counted * tf.ones_like(values) if reduction == "mean" else weights
    return tf.math.divide_no_nan(summed, total(divisor))
