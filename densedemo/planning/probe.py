"""What a model's graph says of its weights and activations."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import keras
import tensorflow as tf

from densedemo.data.schema import Schema
from densedemo.embedding.anchor import without_anchors
from densedemo.embedding.lookup.features import OUTPUT_NAME
from densedemo.embedding.lookup.sequences import PER_ITEM
from densedemo.runtime.scopes import outside_scopes
from densedemo.training.inputs.key_probe import KeyProbe
from densedemo.training.inputs.reader import BatchSource
from densedemo.training.inputs.tensors import as_batch

T = TypeVar("T")
# Ops that allocate their result. Element-wise ops mostly write over their input.
_ALLOCATING = (
    "MatMul",
    "BatchMatMul",
    "Einsum",
    "Conv",
    "Concat",
    "Pack",
    "Gather",
    "Transpose",
    "Tile",
)


def without_weights(function: Callable[[], T]) -> T:
    """Calls a function in which new Keras weights have a shape, but take no memory.

    Keras keeps its count of layer names and its list of such weights by thread. Both end with the
    thread that the function runs in, and a model that is built later is as if it were the first.
    """

    def call() -> T:
        with keras.StatelessScope(initialize_variables=False):
            return function()

    return outside_scopes(call)


def input_bytes(schema: Schema, samples: int) -> int:
    """Three batches of int64 keys (in use, ready, being read), and a position for each key."""
    return samples * (schema.slots * schema.nnz * (3 * 8 + 4) + schema.floats * 3 * 4)


class ModelProbe(KeyProbe):
    """Adds the sizes of the dense part."""

    def __init__(self, model: keras.Model, reader: BatchSource) -> None:
        super().__init__(model, as_batch(reader.schema.no_samples(), reader.schema)[0])
        self._schema, self._reader = reader.schema, reader

    @cached_property
    def _items_per_sample(self) -> float:
        """Of the longest list, on average."""
        batch = self._reader.batches.train_batch(0, 0)
        items = max((len(batch[name].keys) for name in self._schema.list_names), default=0)
        return items / max(len(batch["keys"]), 1)

    def _rows_of(self, op: tf.Operation) -> float:
        """Of its output, for each sample."""
        return self._items_per_sample if f"/{PER_ITEM}" in op.name else 1

    def flops_per_sample(self) -> int:
        """Of the forward pass's matrix products, where their shapes are known."""
        flops = 0
        for op in self._keys_asked.graph.get_operations():
            if op.type.startswith(("MatMul", "BatchMatMul")) and op.inputs[0].shape.rank:
                is_transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
                depth = op.inputs[0].shape[-2 if is_transposed else -1]
                columns = op.outputs[0].shape[1:].num_elements() or 0
                flops += round(2 * (depth or 0) * columns * self._rows_of(op))
        return flops

    def activation_bytes(self, samples: int, training: bool = True) -> int:
        """The largest result or gradient, the inputs, and what the backward pass keeps.

        TensorFlow's allocator may cut the next batch out of a large block that it has kept, and then needs
        another for the same result. That depends on timing, so training counts half of one more.
        """
        sizes = [0]
        for op in self._keys_asked.graph.get_operations():
            looked_up = op.type == "Reshape" and op.name.split("/")[-1].startswith(OUTPUT_NAME)
            if (looked_up or op.type.startswith(_ALLOCATING)) and op.outputs[0].dtype.is_floating:
                shape = op.outputs[0].shape
                if shape.rank and shape[0] is None and shape[1:].is_fully_defined():
                    rows = round(samples * self._rows_of(op))
                    sizes.append(op.outputs[0].dtype.size * rows * math.prod(shape[1:]))
        largest = max(sizes)
        return largest + training * (sum(sizes) + largest // 2) + input_bytes(self._schema, samples)

    def dense_floats(self, trainable: bool) -> int:
        weights = self.model.trainable_weights if trainable else self.model.weights
        return sum(math.prod(weight.shape) for weight in without_anchors(weights))
