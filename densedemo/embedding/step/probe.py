"""Finds out whether a term of the loss is a mean or a sum over the batch, which Keras does not say.

The model is called on a made-up batch, and on that batch repeated: a mean stays, and a sum grows. Either
must also follow from its values on the batch's parts, as a maximum or a variance does not.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from densedemo.comm.base import outside_scopes
from densedemo.embedding import pooling
from densedemo.embedding.request import Request
from densedemo.embedding.stand_in import answered_by

_SAMPLES, _REPEATS, _PARTS = 16, 16, 4
# Calls the model on a batch. The scope collects the penalties of that call.
Terms = Callable[[Any, keras.StatelessScope], Sequence[Any]]


def count_penalties(model: keras.Model, losses: Sequence[Any]) -> int:
    """Of `model.losses`, so many come from the last call. The rest regularise weights."""
    return len(losses) - sum(w.regularizer is not None for w in model.trainable_weights)


def adds_penalties(model: keras.Model, x: Any) -> bool:
    """Whether a training call on these inputs does. It changes nothing."""
    with keras.StatelessScope(collect_losses=True) as scope, answered_by(_vectors_for):
        model(x, training=True)
        return bool(scope.losses)


@dataclass(frozen=True)
class Readings:
    """A term's values on the made-up batch."""

    once: float
    again: float
    repeated: float
    parts: np.ndarray

    def mean_of_parts(self, items: np.ndarray | None = None) -> float:
        """`items` is what each part counts for, unless all count alike."""
        return float(np.average(self.parts, weights=items if np.any(items) else None))

    def is_mean_over(self, items: np.ndarray | None) -> bool:
        return math.isclose(self.once, self.mean_of_parts(items), rel_tol=1e-5)

    def is_sum(self, name: str, items: np.ndarray | None = None) -> bool:
        """Warns if it is neither that nor a mean."""
        once, repeated = self.once, self.repeated
        tolerance = 0.01 if once == self.again else 0.3  # dropout and sampling add noise
        power = math.log(repeated / once, _REPEATS) if once * repeated > 0 else math.nan
        is_sum = abs(power - 1) < tolerance
        joined = self.parts.sum() if is_sum else self.mean_of_parts(items)
        gives = f"it gives {once:.3g} on a batch"
        if not (is_sum or abs(power) < tolerance):
            _warn(name, f"{gives}, and {repeated:.3g} on {_REPEATS} such at once")
        elif not math.isclose(once, joined, rel_tol=tolerance):
            _warn(name, f"{gives}, and {joined:.3g} on that batch in parts")
        return is_sum


def are_sums(model: keras.Model, batch: Any, terms: Terms, names: Sequence[str]) -> list[bool]:
    if not (readings := read(model, batch, terms, names)):
        return [False] * len(names)
    return [each.is_sum(name) for name, each in zip(names, readings, strict=True)]


def read(model: keras.Model, batch: Any, terms: Terms, names: Sequence[str]) -> list[Readings]:
    """`terms` is given batches like this one. If it fails, this warns of `names` and returns nothing.

    Afterwards `model.losses` is not what it was.
    """

    def measure() -> np.ndarray:
        random = np.random.default_rng(0)
        # Zeros among the weights would make many penalties vanish.
        moved = [
            (w, w.value + random.normal(0, 0.05, w.shape))
            for w in model.trainable_weights
            if "float" in w.dtype
        ]
        # Those that the step being traced has created have no value yet.
        moved += [(v, tf.zeros(v.shape, v.dtype)) for v in model.metrics_variables]
        results, whole = [], np.arange(_SAMPLES)
        for samples in (whole, whole, np.tile(whole, _REPEATS), *np.split(whole, _PARTS)):
            with (
                keras.StatelessScope(moved, collect_losses=True) as scope,
                answered_by(_vectors_for),
            ):
                found = terms(_like(batch, samples), scope)
                results.append([float(tf.reduce_sum(term)) for term in found])
        return np.transpose(results)

    try:
        by_term = outside_scopes(measure)
    except Exception as error:  # the user's code, which may take real data only
        _warn(" and ".join(names), f"the model fails on a made-up batch ({error!r:.200})")
        return []
    return [Readings(each[0], each[1], each[2], each[3:]) for each in by_term]


def _warn(name: str, reason: str) -> None:
    warnings.warn(
        f"Cannot tell whether {name} is a mean or a sum over the samples: {reason}. Each worker "
        "takes it of its own part, so the result may depend on the number of workers. Make each "
        "term one mean or one sum.",
        stacklevel=2,
    )


def _vectors_for(request: Request) -> tf.Tensor:
    columns = tf.range(1.0, request.table.width + 1)
    keys = tf.cast(request.keys % 97, tf.float32)[:, tf.newaxis]
    return pooling.pool(tf.sin((keys + 1) * columns) / 2, request)


def _like(batch: Any, samples: np.ndarray) -> Any:
    """These samples of one made-up batch, whose values suit most inputs, labels and weights."""
    random = np.random.default_rng(0)

    def make(tensor: Any) -> Any:
        if tensor is None:
            return None
        dtype, shape = tf.as_dtype(tensor.dtype), [_SAMPLES, *(n or 2 for n in tensor.shape[1:])]
        values: np.ndarray = (
            random.uniform(0.1, 0.9, shape) if dtype.is_floating else random.integers(0, 2, shape)
        )
        values = values[samples]
        dense = tf.as_string(values) if dtype == tf.string else tf.cast(values, dtype)
        if isinstance(tensor, tf.RaggedTensor):
            return tf.RaggedTensor.from_tensor(dense, ragged_rank=tensor.ragged_rank)
        if isinstance(tensor, tf.SparseTensor):
            places = np.argwhere(np.ones_like(values))
            return tf.SparseTensor(places, tf.reshape(dense, [-1]), values.shape)
        return dense

    return tf.nest.map_structure(make, batch)
