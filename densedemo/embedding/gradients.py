"""Custom gradients that are freed with their graph.

TensorFlow registers the backward function of every traced `tf.custom_gradient` for the life of the
process. Through its tensors that function holds the whole graph, and so the tables that the graph reads.
"""

import weakref
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from densedemo.arrays import Nest, Tensor

Backward: TypeAlias = Callable[..., Nest]  # It turns the outputs' gradients into the inputs'.
_COLLECTION = "densedemo_backward_functions"


def custom_gradient(function: Callable[..., tuple[Nest, Backward]]) -> Callable[..., Nest]:
    """Does what `tf.custom_gradient` does, for a function of dense tensors that reads no variable."""

    @tf.autograph.experimental.do_not_convert
    def call(*inputs: Nest) -> Nest:
        if tf.executing_eagerly():
            return tf.custom_gradient(function)(*inputs)
        results: list[Tensor | None] = []
        structures = []

        def forward(*given: Nest) -> tuple[list[Tensor | None], Backward]:
            outputs, backward = function(*given)
            structures.append(tf.nest.map_structure(lambda _: None, outputs))
            results.extend(tf.nest.flatten(outputs))
            tf.compat.v1.add_to_collection(_COLLECTION, backward)  # Now the graph keeps it alive.
            return results, _weakly(backward)

        outputs = tf.custom_gradient(forward)(*inputs)
        # Older versions of TensorFlow keep this list too, of which they need only the length.
        results[:] = [None] * len(results)
        return tf.nest.pack_sequence_as(structures[0], outputs)

    return call


def _weakly(function: Backward) -> Backward:
    """Returns a function that calls this one without keeping it alive."""
    proxy = weakref.proxy(function)
    return lambda *upstream: proxy(*upstream)
