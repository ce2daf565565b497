"""Runs a model on made-up requests, to learn what a server may do with it."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import keras
import numpy as np
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.errors import DenseDemoError
from densedemo.serving import made_up
from densedemo.serving.ranking import Ranking
from densedemo.serving.signatures import Columns, Inputs, RawValues
from densedemo.serving.user_once import UserOnce

Outputs = Mapping[str, Tensor]
# A model of the user's own may answer a request that was made up with any of these.
REFUSALS = (tf.errors.OpError, DenseDemoError, ValueError, TypeError)
# The lists of the two samples that are compared are of different lengths, and neither is the longest.
_LENGTHS = np.array([4, 1, 3, 2, 3, 5, 2, 1, 2, 3, 1, 4, 2, 3, 1, 2])
_COMPARED = slice(7, 9)


def scores_each_sample_alone(run: Callable[[Nest], Outputs], keys: Inputs) -> bool:
    """Returns whether two samples from a batch's middle get the same outputs without the others."""
    with suppress(*REFUSALS):
        x = keys.prepare(made_up.key_request(keys.specs, _LENGTHS))
        whole, part = run(x), run(tf.nest.map_structure(_compared, x))
        if all(tuple(values.shape[:1]) == _LENGTHS.shape for values in whole.values()):
            return _are_close(tf.nest.map_structure(_compared, whole), part)
    return False


def rewired(
    model: keras.Model,
    raw: RawValues,
    ranking: Ranking,
    rank: Callable[[UserOnce | None, Columns], Outputs],
) -> UserOnce | None:
    """Returns the rewired model, if there can be one and it scores made-up candidates as the model does."""
    if not isinstance(model, keras.Function):
        return None
    lengths = {feature.name: _LENGTHS for feature in raw.schema.read_features}
    request = {
        name: tf.reshape(v, [2, 3, *v.shape[1:]]) if name in ranking.candidates else v[:2]
        for name, v in made_up.raw_request(raw, made_up.raw_values(raw, 6, lengths)).items()
    }
    with suppress(*REFUSALS):
        user_once = UserOnce(model, ranking.of_user())
        if _are_close(rank(user_once, request), rank(None, request)):
            return user_once
    return None


def _compared(values: Tensor | None) -> Tensor | None:
    if isinstance(values, tf.SparseTensor):
        return tf.RaggedTensor.from_sparse(values)[_COMPARED].to_sparse()
    return None if values is None else values[_COMPARED]


def _are_close(outputs: Outputs, others: Outputs) -> bool:
    def is_close(one: Tensor, other: Tensor) -> bool:
        if one.shape != other.shape or not one.dtype.is_floating:
            return np.array_equal(one, other)
        rounding = 1e-4 if one.dtype.size >= 4 else 1e-2
        one, other = tf.cast(one, tf.float32), tf.cast(other, tf.float32)
        return np.allclose(one, other, rounding, rounding / 10, equal_nan=True)

    return all(is_close(outputs[name], others[name]) for name in outputs)
