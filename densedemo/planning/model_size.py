"""Reads the size of a model's dense weights, activations and arithmetic from its traced graph."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import keras
import tensorflow as tf

from densedemo.data.batches.base import Batches
from densedemo.data.schema import Schema
from densedemo.embedding.anchor import without_anchors
from densedemo.embedding.lookup.features import OUTPUT_NAME
from densedemo.embedding.lookup.sequences import PER_ITEM
from densedemo.planning.sampling import KeySampler
from densedemo.runtime.scopes import outside_scopes
from densedemo.training.inputs.tensors import as_batch

T = TypeVar("T")
_MATRIX_PRODUCTS = ("MatMul", "BatchMatMul")
# These ops allocate their result, while element-wise ops mostly write over their input.
_ALLOCATING = (*_MATRIX_PRODUCTS, "Einsum", "Conv", "Concat", "Pack", "Gather", "Transpose", "Tile")


def without_weights(function: Callable[[], T]) -> T:
    """Calls a function in which new Keras weights have a shape, but take no memory.

    Keras keeps its count of layer names and its list of such weights by thread. Both end with the
    thread that the function runs in, so a model that is built later is as if it were the first.
    """

    def call() -> T:
        with keras.StatelessScope(initialize_variables=False):
            return function()

    return outside_scopes(call)


def input_bytes(schema: Schema, samples: int) -> int:
    """Returns the bytes of three batches (in use, ready, being read) and of a position for each key."""
    return samples * (schema.slots * schema.nnz * (3 * 8 + 4) + schema.floats * 3 * 4)


class ModelSize(KeySampler):
    """A model that was traced on the columns of some data. It tells sizes as well as keys."""

    def __init__(self, model: keras.Model, batches: Batches) -> None:
        super().__init__(model, as_batch(batches.schema.no_samples(), batches.schema)[0])
        self.batches = batches

    @property
    def weight_bytes(self) -> int:
        """The bytes of all dense weights."""
        return _bytes_of(self.model.weights)

    @property
    def gradient_bytes(self) -> int:
        """The bytes of the dense weights that are trained, and so of their gradients."""
        return _bytes_of(self.model.trainable_weights)

    def flops_per_sample(self) -> int:
        """Returns the operations of the forward pass's matrix products, where their shapes are known."""
        flops = 0
        for op in self._keys_asked.graph.get_operations():
            if op.type.startswith(_MATRIX_PRODUCTS) and op.inputs[0].shape.rank:
                is_transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
                depth = op.inputs[0].shape[-2 if is_transposed else -1]
                columns = op.outputs[0].shape[1:].num_elements() or 0
                flops += round(2 * (depth or 0) * columns * self._rows_per_sample(op))
        return flops

    def activation_bytes(self, samples: int, training: bool = True) -> int:
        """Returns the bytes of the inputs, the largest result, and what the backward pass keeps.

        TensorFlow's allocator may cut the next batch out of a large block that it has kept, and then needs
        another for the same result. That depends on timing, so training counts half of one more.
        """
        sizes = [0]
        for op in self._keys_asked.graph.get_operations():
            is_lookup = op.type == "Reshape" and op.name.split("/")[-1].startswith(OUTPUT_NAME)
            if (is_lookup or op.type.startswith(_ALLOCATING)) and op.outputs[0].dtype.is_floating:
                shape = op.outputs[0].shape
                if shape.rank and shape[0] is None and shape[1:].is_fully_defined():
                    rows = round(samples * self._rows_per_sample(op))
                    sizes.append(op.outputs[0].dtype.size * rows * math.prod(shape[1:]))
        largest = max(sizes)
        for_backward_pass = sum(sizes) + largest // 2 if training else 0
        return largest + for_backward_pass + input_bytes(self.batches.schema, samples)

    def _rows_per_sample(self, op: tf.Operation) -> float:
        """Returns the rows of the op's output for each sample: one, or one for each item of a list."""
        return self._items_per_sample if f"/{PER_ITEM}" in op.name else 1

    @cached_property
    def _items_per_sample(self) -> float:
        """The mean length of the longest list feature, in the first batch."""
        batch = self.batches.train_batch(0, 0)
        items = max((len(batch[name].keys) for name in self.batches.schema.list_names), default=0)
        return items / max(len(batch["keys"]), 1)


def _bytes_of(weights: list[keras.Variable]) -> int:
    return 4 * sum(math.prod(weight.shape) for weight in without_anchors(weights))
