"""Pairs each label with its output, its loss and its weights, for training and evaluation alike."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import keras
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.data.features import DEFAULT_LABEL, Label
from densedemo.errors import DenseDemoError
from densedemo.layers.retrieval import RetrievalLoss
from densedemo.layers.sampled_softmax import SampledSoftmaxLoss
from densedemo.training.losses import Loss, is_stock, name_of
from densedemo.training.unknown_labels import OverKnownLabels, known_part, weighed

_OF_REAL_LABELS = ("meansquarederror", "meanabsoluteerror", "huber", "logcosh", "poisson")


@dataclass(frozen=True)
class Term:
    """One label of a batch, with all that its loss or its metrics need.

    Attributes:
        label: its name, or None where labels have no names.
        factor: its entry of `loss_weights`.
        weights: the sample weights, if any. They are 0 where the label is unknown.
        known: if the label may be unknown, 1 for each sample that has it, and else 0.
    """

    label: str | None
    loss: keras.losses.Loss
    factor: float
    y: Nest
    output: Nest
    weights: Nest
    known: Tensor | None = None

    def __str__(self) -> str:
        return "the label" if self.label is None else f"label {self.label!r}"

    @property
    def kind(self) -> str | None:
        """What the loss says of the output: "logit", "probability", "real", "retrieval" or "next_item"."""
        if isinstance(self.loss, RetrievalLoss):
            return self.loss.kind
        name = name_of(self.loss).replace("_", "")
        if is_stock(self.loss) and name in ("binarycrossentropy", "binaryfocalcrossentropy"):
            return "logit" if getattr(self.loss, "from_logits", False) else "probability"
        return "real" if is_stock(self.loss) and name in _OF_REAL_LABELS else None


class Labels:
    """The losses of a model, by the labels that they are for.

    Attributes:
        has_loss: false for a model that only predicts.
    """

    def __init__(
        self,
        model: keras.Model,
        loss: Loss | Mapping[str, Loss] | None,
        loss_weights: Mapping[str, float] | None,
    ) -> None:
        self.has_loss = loss is not None
        self._model = model
        self._factors = loss_weights or {}
        given: dict[str | None, object] = {None: loss}
        if isinstance(loss, Mapping) and "class_name" not in loss:  # Else it is one loss's config.
            given = dict(loss.items())
        self._by_label = None not in given
        self._losses = {
            label: None if stated is None else keras.losses.get(stated)
            for label, stated in given.items()
        }
        if not isinstance(self._factors, Mapping) or not all(
            isinstance(factor, Real) and 0 <= float(factor) < math.inf
            for factor in self._factors.values()
        ):
            raise DenseDemoError(
                f"loss_weights gives labels numbers of 0 or more, not {loss_weights}."
            )

    def terms(self, y: Nest, outputs: Nest, weights: Nest) -> list[Term]:
        """Returns a term for each label that has a loss, and refuses names that do not match."""
        if y is None:
            raise DenseDemoError("this needs batches with labels.")
        named = self._named(outputs)
        losses = self._losses if self._by_label else self._for_each_label(y, named)
        trained = [label for label in losses if label is not None]
        _check_names("loss_weights", self._factors, trained)
        if isinstance(weights, Mapping):  # They may also name labels that are not learnt.
            others = [label for label in weights if not (isinstance(y, Mapping) and label in y)]
            _check_names("the sample weights", others, trained)

        def select(values: Nest, label: str | None, what: str) -> Nest:
            if label is None or (len(losses) == 1 and not isinstance(values, Mapping)):
                return values
            if isinstance(values, Mapping) and label in values:
                return values[label]
            has = f"only {', '.join(values)}" if isinstance(values, Mapping) else "one with no name"
            raise DenseDemoError(
                f"there is a loss for {label!r}, but no such {what}: there is {has}."
            )

        terms = []
        for label, stated in losses.items():
            loss = stated.loss if isinstance(stated, OverKnownLabels) else stated
            label_weights = weights.get(label) if isinstance(weights, Mapping) else weights
            labels, known = select(y, label, "label"), None
            if isinstance(stated, OverKnownLabels):
                labels, known = known_part(labels)
                label_weights = known if label_weights is None else weighed(known, label_weights)
            else:
                labels = _without_unknown(labels, label_weights)
            output = outputs if isinstance(loss, RetrievalLoss) else select(named, label, "output")
            factor = float(self._factors.get(label or "", 1))
            terms.append(Term(label, loss, factor, labels, output, label_weights, known))
        return terms

    def _named(self, outputs: Nest) -> Nest:
        """Names a functional model's list of outputs after their layers, if the labels have names."""
        names = getattr(self._model, "output_names", None)
        if self._by_label and isinstance(outputs, list | tuple) and names:
            return dict(zip(names, outputs, strict=True))
        return outputs

    def _for_each_label(self, y: Nest, outputs: Nest) -> dict[str | None, keras.losses.Loss]:
        """Spreads a single loss over the labels.

        One of Keras's serves every output, and a function of the user's own gets them all at once.
        """
        loss = self._losses[None]
        if isinstance(loss, RetrievalLoss) and isinstance(y, Mapping) and len(y) == 1:
            return dict.fromkeys(y, loss)
        if not (loss is None or is_stock(loss) or isinstance(loss, RetrievalLoss)):
            return self._losses
        if isinstance(outputs, Mapping) and not isinstance(loss, RetrievalLoss):
            return dict.fromkeys(outputs, loss)
        if isinstance(y, Mapping) and len(y) > 1:
            raise DenseDemoError(
                f"the labels are {', '.join(y)}, and the model's output has no such name. Give the model "
                "a dict of outputs by label, or name the one to train on: loss={label: loss}."
            )
        return dict.fromkeys(y, loss) if isinstance(y, Mapping) else self._losses


def _check_names(what: str, names: Iterable[str], trained: list[str]) -> None:
    if unknown := [name for name in names if name not in trained]:
        raise DenseDemoError(
            f"{what} name {unknown[0]!r}, and the labels with a loss are {trained}."
        )


def _without_unknown(y: Nest, weights: Nest) -> Nest:
    """Returns the labels with 0 for those that are NaN at a weight of 0, since 0 times NaN is still NaN."""
    if not isinstance(weights, tf.Tensor):
        return y

    def known(labels: Tensor) -> Tensor:
        if not (isinstance(labels, tf.Tensor) and labels.dtype.is_floating and labels.shape.rank):
            return labels
        ignored = tf.equal(weights, tf.zeros([], weights.dtype))
        while ignored.shape.rank > labels.shape.rank:
            ignored = tf.reduce_all(ignored, axis=-1)
        while ignored.shape.rank < labels.shape.rank:
            ignored = ignored[..., tf.newaxis]
        if not all(n in (1, m) for n, m in zip(ignored.shape[1:], labels.shape[1:], strict=True)):
            return labels
        is_unknown = ignored & ~tf.math.is_finite(labels)
        return tf.ensure_shape(
            tf.where(is_unknown, tf.zeros([], labels.dtype), labels), labels.shape
        )

    return tf.nest.map_structure(known, y)


def losses_for(labels: Sequence[Label]) -> dict[str, Loss]:
    """Returns cross-entropy on a logit for each binary label, and the squared error for each real one.

    A next item has the loss of its `SampledSoftmax`.
    """
    binary = keras.losses.BinaryCrossentropy(from_logits=True)
    real = keras.losses.MeanSquaredError()
    losses: dict[str, Loss] = {}
    for label in labels or [DEFAULT_LABEL]:
        loss = SampledSoftmaxLoss() if label.is_key else real if label.is_real else binary
        losses[label.name] = OverKnownLabels(loss) if label.has_unknown else loss
    return losses
