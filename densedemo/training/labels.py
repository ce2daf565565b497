"""Pairs each label with its output, its loss and its weights, for training and evaluation alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import keras
import tensorflow as tf

from densedemo.data.features import DEFAULT_LABEL, Label
from densedemo.errors import DenseDemoError
from densedemo.keras_compat.losses import is_stock
from densedemo.layers.retrieval import RetrievalLoss

_OF_REAL_LABELS = ("meansquarederror", "meanabsoluteerror", "huber", "logcosh", "poisson")


@dataclass(frozen=True)
class Term:
    label: str | None  # None where labels have no names
    loss: Any
    factor: float
    y: Any
    output: Any
    weights: Any

    def __str__(self) -> str:
        return "the label" if self.label is None else f"label {self.label!r}"

    @property
    def kind(self) -> str | None:
        """What the loss says of the output: "logit", "probability", "real" or "retrieval"."""
        if isinstance(self.loss, RetrievalLoss):
            return "retrieval"
        name = getattr(self.loss, "__name__", type(self.loss).__name__).lower().replace("_", "")
        if is_stock(self.loss) and name in ("binarycrossentropy", "binaryfocalcrossentropy"):
            return "logit" if getattr(self.loss, "from_logits", False) else "probability"
        return "real" if is_stock(self.loss) and name in _OF_REAL_LABELS else None


class Labels:
    def __init__(
        self, model: keras.Model, loss: Any, loss_weights: Mapping[str, float] | None
    ) -> None:
        self._model, self._factors = model, loss_weights or {}
        self._by_label = isinstance(loss, Mapping) and "class_name" not in loss
        given = loss if self._by_label else {None: loss}
        self.losses = {
            label: None if each is None else keras.losses.get(each) for label, each in given.items()
        }
        if not isinstance(self._factors, Mapping) or not all(
            isinstance(factor, Real) and 0 <= float(factor) < math.inf
            for factor in self._factors.values()
        ):
            raise DenseDemoError(
                f"loss_weights gives labels numbers of 0 or more, not {loss_weights}."
            )

    def terms(self, y: Any, outputs: Any, weights: Any) -> list[Term]:
        if y is None:
            raise DenseDemoError("this needs batches with labels.")
        named = self._named(outputs)
        losses = self.losses if self._by_label else self._for_each_label(y, named)
        trained = [label for label in losses if label is not None]
        for what, given in (("loss_weights", self._factors), ("the sample weights", weights)):
            for label in given if isinstance(given, Mapping) else ():
                if label not in trained and not (
                    what != "loss_weights" and isinstance(y, Mapping) and label in y
                ):
                    raise DenseDemoError(
                        f"{what} name {label!r}, and the labels with a loss are {trained}."
                    )

        def own(values: Any, label: str | None, what: str) -> Any:
            if label is None or (len(losses) == 1 and not isinstance(values, Mapping)):
                return values
            if not isinstance(values, Mapping) or label not in values:
                has = (
                    f"only {', '.join(values)}"
                    if isinstance(values, Mapping)
                    else "one with no name"
                )
                raise DenseDemoError(
                    f"there is a loss for {label!r}, but no such {what}: there is {has}."
                )
            return values[label]

        def term(label: str | None, loss: Any) -> Term:
            own_weights = weights.get(label) if isinstance(weights, Mapping) else weights
            return Term(
                label,
                loss,
                float(self._factors.get(label or "", 1)),
                _without_unknown(own(y, label, "label"), own_weights),
                outputs if isinstance(loss, RetrievalLoss) else own(named, label, "output"),
                own_weights,
            )

        return [term(label, loss) for label, loss in losses.items()]

    def _named(self, outputs: Any) -> Any:
        """A functional model's list of outputs goes by the names of their layers, where labels have names."""
        names = getattr(self._model, "output_names", None)
        if self._by_label and isinstance(outputs, list | tuple) and names:
            return dict(zip(names, outputs, strict=True))
        return outputs

    def _for_each_label(self, y: Any, outputs: Any) -> dict[str | None, Any]:
        """One of Keras's losses serves every output. A function of the user's own gets them all at once."""
        loss = self.losses[None]
        if isinstance(loss, RetrievalLoss) and isinstance(y, Mapping) and len(y) == 1:
            return dict.fromkeys(y, loss)
        if not (loss is None or is_stock(loss) or isinstance(loss, RetrievalLoss)):
            return self.losses
        if isinstance(outputs, Mapping) and not isinstance(loss, RetrievalLoss):
            return dict.fromkeys(outputs, loss)
        if isinstance(y, Mapping) and len(y) > 1:
            raise DenseDemoError(
                f"the labels are {', '.join(y)}, and the model's output has no such name. Give the model "
                "a dict of outputs by label, or name the one to train on: loss={label: loss}."
            )
        return dict.fromkeys(y, loss) if isinstance(y, Mapping) else self.losses


def _without_unknown(y: Any, weights: Any) -> Any:
    """A label of weight 0 may be NaN, for "unknown". It becomes 0, since 0 times NaN is still NaN."""
    if not isinstance(weights, tf.Tensor):
        return y

    def known(labels: Any) -> Any:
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


def losses_for(labels: Sequence[Label]) -> dict[str, Any]:
    """Cross-entropy on a logit for each binary label, and the squared error for each real one."""
    kinds = {label.name: label.is_real for label in labels or [DEFAULT_LABEL]}
    binary, real = (
        keras.losses.BinaryCrossentropy(from_logits=True),
        keras.losses.MeanSquaredError(),
    )
    return {name: real if is_real else binary for name, is_real in kinds.items()}
