"""Batches as they travel from the chief to a worker."""

from collections.abc import Mapping
from typing import TypeAlias

import msgspec
import tensorflow as tf

from densedemo.arrays import Array, Nest, Tensor
from densedemo.ps.cluster.encoding import as_array


class _Dense(msgspec.Struct, tag=True):
    values: Array
    dtype: str


class _Ragged(msgspec.Struct, tag=True):
    values: "PackedBatch"
    row_splits: Array


class _Sparse(msgspec.Struct, tag=True):
    indices: Array
    values: _Dense
    shape: Array


class _Dict(msgspec.Struct, tag=True):
    items: "dict[str | int, PackedBatch]"


class _Sequence(msgspec.Struct, tag=True):
    items: "list[PackedBatch]"
    is_list: bool


PackedBatch: TypeAlias = _Dense | _Ragged | _Sparse | _Dict | _Sequence | None


def pack(batch: Nest) -> PackedBatch:
    """Returns a structure of dense, ragged or sparse tensors as a message."""
    if isinstance(batch, tf.RaggedTensor):
        return _Ragged(pack(batch.values), as_array(batch.row_splits))
    if isinstance(batch, tf.SparseTensor):
        values = _pack_dense(batch.values)
        return _Sparse(as_array(batch.indices), values, as_array(batch.dense_shape))
    if isinstance(batch, Mapping):
        return _Dict({name: pack(item) for name, item in batch.items()})
    if isinstance(batch, list | tuple):
        return _Sequence([pack(item) for item in batch], isinstance(batch, list))
    return None if batch is None else _pack_dense(batch)


def _pack_dense(tensor: Tensor) -> _Dense:
    sendable = tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor
    return _Dense(as_array(sendable), tensor.dtype.name)


def unpack(packed: PackedBatch) -> Nest:
    """Returns the structure that `pack` was given."""
    match packed:
        case _Dense(values, dtype):
            return tf.constant(values, dtype)
        case _Ragged(values, splits):
            return tf.RaggedTensor.from_row_splits(
                unpack(values), tf.constant(splits), validate=False
            )
        case _Sparse(indices, values, shape):
            return tf.SparseTensor(indices, unpack(values), shape)
        case _Dict(items):
            return {name: unpack(item) for name, item in items.items()}
        case _Sequence(items, is_list):
            return (list if is_list else tuple)(map(unpack, items))
    return None
