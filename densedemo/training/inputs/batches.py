"""Batches as nests of dense, ragged and sparse tensors whose first axis counts samples."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.embedding.context import current
from densedemo.errors import DenseDemoError
from densedemo.runtime.devices import HOST


class OnDevices(NamedTuple):
    """A process's batch, cut among its workers and copied to their devices. Keys may be narrow."""

    parts: tuple[Nest, ...]

    @classmethod
    def of(cls, batch: Nest, devices: Sequence[str]) -> "OnDevices":
        def copy(part: Nest, device: str) -> Nest:
            with tf.device(device):
                return tf.nest.map_structure(_copy, part, expand_composites=True)

        with tf.device("/device:CPU:0"):
            parts = divide(as_tensors(batch), len(devices))
        return cls(tuple(map(copy, parts, devices)))

    def part(self, i: int) -> Nest:
        """Returns the part of this process's worker `i`, with its keys widened to int64."""

        def widen(tensor: Tensor | None) -> Tensor | None:
            is_narrow = tensor is not None and tensor.dtype.is_integer and tensor.dtype != tf.int64
            return tf.cast(tensor, tf.int64) if is_narrow else tensor

        return tf.nest.map_structure(widen, self.parts[i])


def as_tensors(batch: Nest) -> Nest:
    """Returns `x`, `(x, y)` or `(x, y, weights)` as a triple of tensors, with None for what is absent."""
    if isinstance(batch, OnDevices):
        return batch
    parts = batch if isinstance(batch, tuple) else (batch,)
    if not 1 <= len(parts) <= 3:
        raise DenseDemoError(f"a batch is x, (x, y) or (x, y, weights), not {len(parts)} items.")

    def convert(value: object) -> Tensor | None:
        ready = value is None or isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor)
        return value if ready else tf.convert_to_tensor(value)

    triple = tf.nest.map_structure(convert, (*parts, None, None)[:3])
    sizes = {int(size_of(t)) if t.shape.rank else None for t in _tensors(triple)}
    if len(sizes) != 1 or None in sizes:
        raise DenseDemoError(
            f"a batch's tensors must agree in their first dimension, but have {sizes}. Workers "
            "divide a batch by samples, so batch the dataset, and draw what all samples share inside the "
            "model. For negatives, densedemo.SampledSoftmax(shared=True) does that."
        )
    return triple


def size_of(batch: Nest) -> Tensor:
    """Returns a batch's number of samples: a scalar tensor, or an int where it is known."""
    first = _tensors(batch)[0]
    if isinstance(first, tf.RaggedTensor):
        return first.row_splits.shape[0] - 1 if tf.executing_eagerly() else first.nrows(tf.int64)
    if isinstance(first, tf.SparseTensor):
        return first.dense_shape[0]
    if tf.executing_eagerly():
        return first.shape[0]
    shape = tf.shape(first, tf.int64)
    with tf.device(HOST):  # where a shape is, even that of a tensor on a GPU
        return shape[0]


def rows(batch: Nest, start: int | Tensor, stop: int | Tensor) -> Nest:
    """Returns samples `start` to `stop` of a batch."""

    def cut(tensor: Tensor | None) -> Tensor | None:
        if not isinstance(tensor, tf.SparseTensor):
            return None if tensor is None else tensor[start:stop]
        corner = tf.one_hot(0, tensor.shape.rank, dtype=tf.int64)
        size = tf.concat([[tf.cast(stop - start, tf.int64)], tensor.dense_shape[1:]], axis=0)
        return tf.sparse.slice(tensor, corner * start, size)

    return tf.nest.map_structure(cut, batch)


def divide(batch: Nest, count: int) -> list[Nest]:
    """Cuts a batch into `count` parts whose sizes differ by one at most."""
    if count == 1:
        return [batch]
    size = size_of(batch)
    return [rows(batch, size * i // count, size * (i + 1) // count) for i in range(count)]


def spec_of(batch: Nest) -> Nest:
    """Returns the batch's types and shapes, for any number of samples."""

    def relax(tensor: Tensor | None) -> tf.TypeSpec | None:
        if tensor is None:
            return None
        if isinstance(tensor, tf.SparseTensor):
            return tf.SparseTensorSpec([None] * tensor.shape.rank, tensor.dtype)
        shape = [None, *tensor.shape[1:]]
        if isinstance(tensor, tf.RaggedTensor):
            return tf.RaggedTensorSpec(
                shape, tensor.dtype, tensor.ragged_rank, tensor.row_splits.dtype
            )
        return tf.TensorSpec(shape, tensor.dtype)

    return tf.nest.map_structure(relax, batch)


def empty(specs: Nest) -> Nest:
    """Returns a batch of no samples."""

    def make(spec: tf.TypeSpec | None) -> Tensor | None:
        if spec is None:
            return None
        zeros = tf.zeros([0, *(size or 1 for size in spec.shape[1:])], spec.dtype)
        if isinstance(spec, tf.RaggedTensorSpec):
            no_rows = tf.zeros([1], spec.row_splits_dtype)
            flat = tf.zeros([0, *spec.shape[spec.ragged_rank + 1 :]], spec.dtype)
            return tf.RaggedTensor.from_nested_row_splits(flat, [no_rows] * spec.ragged_rank)
        return tf.sparse.from_dense(zeros) if isinstance(spec, tf.SparseTensorSpec) else zeros

    return tf.nest.map_structure(make, specs)


def empty_of(data: object) -> Nest:
    """Returns a batch of no samples, for data that has no batch."""
    if not hasattr(data, "element_spec"):
        raise DenseDemoError(
            "this worker has no batch at all, so it cannot know their shapes. Give it a "
            "tf.data.Dataset, or one batch of no samples."
        )
    return as_tensors(empty(data.element_spec))


def same_length(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Pads this process's batched dataset with empty batches to the length of the longest.

    `model.fit` and `model.evaluate` need that when there are several processes; `Trainer` does
    not. Every process calls it. A dataset that does not know its length is read once to count it.
    """

    def count() -> int:
        length = int(dataset.cardinality())
        if length == tf.data.INFINITE_CARDINALITY:
            raise DenseDemoError("same_length needs a dataset that ends. Call it before repeat().")
        return length if length >= 0 else int(dataset.reduce(0, lambda total, _: total + 1))

    longest = max(current().comm.gather(count))
    # Endless padding also covers a random filter that lets fewer batches through next time.
    padded = dataset.concatenate(tf.data.Dataset.from_tensors(empty(dataset.element_spec)).repeat())
    return padded.take(longest).apply(tf.data.experimental.assert_cardinality(longest))


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tf.identity(tensor)


def _tensors(batch: Nest) -> list[Tensor]:
    return [tensor for tensor in tf.nest.flatten(batch) if tensor is not None]
