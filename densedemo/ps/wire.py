"""Batches as they travel from the chief to a worker."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf


def pack(batch: Any) -> Any:
    """Each node becomes a list that starts with its kind."""
    if isinstance(batch, tf.RaggedTensor):
        return ["ragged", pack(batch.values), batch.row_splits]
    if isinstance(batch, tf.SparseTensor):
        return ["sparse", batch.indices, pack(batch.values), batch.dense_shape]
    if isinstance(batch, Mapping):
        return ["dict", {name: pack(part) for name, part in batch.items()}]
    if isinstance(batch, list | tuple):
        return ["list" if isinstance(batch, list) else "tuple", list(map(pack, batch))]
    if batch is None:
        return ["none"]
    return [
        "tensor",
        tf.cast(batch, tf.float32) if batch.dtype == tf.bfloat16 else batch,
        batch.dtype.name,
    ]


def unpack(packed: Any) -> Any:
    match packed:
        case ["ragged", values, splits]:
            return tf.RaggedTensor.from_row_splits(
                unpack(values), tf.constant(splits), validate=False
            )
        case ["sparse", indices, values, shape]:
            return tf.SparseTensor(indices, unpack(values), shape)
        case ["dict", parts]:
            return {name: unpack(part) for name, part in parts.items()}
        case [("list" | "tuple") as kind, parts]:
            return (list if kind == "list" else tuple)(map(unpack, parts))
        case ["tensor", array, dtype]:
            return tf.constant(array, dtype)
    return None
