"""Keeps an exported graph small, by tracing each recurring piece of it only once.

TensorFlow needs some 17 KB for each op that it exports. A lookup or the hashing of a column takes a
hundred ops or more, and a model may have a thousand of them. A server that loads the graph would copy each
piece into every place that calls it, and then take seconds to optimise the copies, so it is told not to.
"""

import functools
from collections.abc import Callable, Hashable
from typing import TypeVar

import tensorflow as tf

from densedemo.arrays import Tensor

T = TypeVar("T")


def traced_once(function: Callable[..., T]) -> Callable[..., T]:
    """Makes each call of `function` a single op, which refers to a graph that like calls share.

    Positional arguments are tensors or None, and keyword arguments are hashable settings. Calls are
    alike if they differ only in their tensors' values and first dimensions.
    """

    @functools.cache
    def graph_for(*specs: tf.TensorSpec | None, **settings: Hashable) -> Callable[..., T]:
        traced = tf.function(
            lambda *given: function(*given, **settings),
            autograph=False,
            experimental_attributes={"_noinline": True},
        )
        return traced.get_concrete_function(*specs)

    @functools.wraps(function)
    def call(*tensors: Tensor | None, **settings: Hashable) -> T:
        specs = [None if tensor is None else _any_length(tensor) for tensor in tensors]
        return graph_for(*specs, **settings)(*tensors)

    return call


def _any_length(tensor: Tensor) -> tf.TensorSpec:
    shape = [None, *tensor.shape[1:]] if tensor.shape.rank else tensor.shape
    return tf.TensorSpec(shape, tensor.dtype)
