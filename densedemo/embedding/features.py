"""Turns a feature's dense, ragged or sparse keys into a request, and the answer into its output."""

import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from densedemo.embedding import checks
from densedemo.embedding.request import COMBINERS, Request
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError

OUTPUT_NAME = "looked_up"  # of the op that gives a feature's vectors


class Structure:
    """A table, a list of tables or a dict of them, and values given in the same form."""

    def __init__(self, tables: Any, combiner: Any) -> None:
        self.names: list[Any] = [None]
        self.kind: type | None = None
        if isinstance(tables, Mapping):
            self.kind, self.names = dict, list(tables)
        elif isinstance(tables, list | tuple):
            self.kind, self.names = list, list(range(len(tables)))
        self.tables: list[Table] = self.flatten(tables, "tables")
        if not self.tables or not all(isinstance(table, Table) for table in self.tables):
            raise DenseDemoError("Embedding takes a densedemo.Table, or a list or dict of them.")
        same = combiner is None or isinstance(combiner, str)
        self.combiners = (
            [combiner] * len(self.names) if same else self.optional(combiner, "combiner")
        )
        for name in self.combiners:
            if name not in (None, *COMBINERS):
                raise DenseDemoError(f"unknown combiner {name!r}; choose {', '.join(COMBINERS)}.")

    def flatten(self, values: Any, what: str) -> list[Any]:
        if self.kind is None and not isinstance(values, Mapping):
            return [values]
        if self.kind is dict and isinstance(values, Mapping) and set(values) == set(self.names):
            return [values[name] for name in self.names]
        if (
            self.kind is list
            and isinstance(values, list | tuple)
            and len(values) == len(self.names)
        ):
            return list(values)
        wanted: dict[type, str] = {
            dict: f"a dict of {self.names}",
            list: f"a list of {len(self.names)}",
        }
        given = list(values) if isinstance(values, Mapping) else f"a {type(values).__name__}"
        raise DenseDemoError(
            f"{what} must be {wanted[self.kind] if self.kind else 'one value'}, like the layer's "
            f"tables, not {given}."
        )

    def optional(self, values: Any, what: str) -> list[Any]:
        """As `flatten`, but all may be None, and a dict may leave features out."""
        if values is None:
            return [None] * len(self.names)
        if self.kind is dict and isinstance(values, Mapping):
            return self.flatten(dict.fromkeys(self.names) | dict(values), what)
        return self.flatten(values, what)

    def pack(self, values: list[Any]) -> Any:
        if self.kind is dict:
            return dict(zip(self.names, values, strict=True))
        return values if self.kind else values[0]


def output_shape(keys: Any, table: Table, combiner: str | None) -> tuple[int | None, ...]:
    """Takes a tensor or a KerasTensor, and checks that the feature can take it."""
    dtype, shape = tf.as_dtype(keys.dtype), tuple(keys.shape)
    if not dtype.is_integer:
        raise DenseDemoError(
            f"keys for table {table.name!r} must be integers, not {dtype.name}. Start a "
            "functional or Sequential model with keras.Input(shape, dtype='int64')."
        )
    in_bags = isinstance(keys, tf.RaggedTensor | tf.SparseTensor) or any(
        getattr(keys, kind, False) for kind in ("ragged", "sparse")
    )
    if in_bags and (not combiner or len(shape) != 2):
        raise DenseDemoError(
            f"ragged or sparse keys for table {table.name!r} must have two dimensions and a "
            f"combiner ({', '.join(COMBINERS)}), but have shape {shape} and combiner {combiner}."
        )
    if combiner and len(shape) < 2:
        raise DenseDemoError(
            f"a combiner reduces the last axis, but the keys for table {table.name!r} have shape "
            f"{shape}. Add an axis, or leave out the combiner."
        )
    return (*(shape[:-1] if combiner else shape), table.width)


class Feature:
    """One input of one call of a layer."""

    def __init__(self, table: Table, combiner: str | None, keys: Any, weights: Any) -> None:
        self._static_shape = output_shape(keys, table, combiner)
        if weights is not None and not combiner:
            raise DenseDemoError(f"weights for table {table.name!r} need a combiner. Give it one.")
        flat, splits, self._shape = _flatten(keys, bool(combiner))
        self.samples = self._shape[0] if self._static_shape[:-1] else tf.constant(1)
        self.weights = misfit = None
        if weights is not None:
            self.weights, misfit = _flat_weights(weights, keys, flat, table)
        fixed_weights = None if self.weights is None else tf.stop_gradient(self.weights)
        in_bags = isinstance(keys, tf.RaggedTensor | tf.SparseTensor)
        bag_size = keys.shape[-1] if combiner and not in_bags else None
        flat, combiner = tf.cast(flat, tf.int64), combiner or "sum"
        self.request = Request(table, flat, splits, fixed_weights, combiner, bag_size, misfit)

    def finish(self, rows: tf.Tensor) -> tf.Tensor:
        """Takes the engine's output."""
        shape = tf.concat([self._shape, [self.request.table.width]], axis=0)
        output = tf.reshape(rows, shape, name=OUTPUT_NAME)
        output.set_shape(self._static_shape)
        if output.shape[0] == 0 and not tf.executing_eagerly():
            # Keras does not reduce a loss that is known to be empty, and then cannot add penalties.
            return tf.compat.v1.placeholder_with_default(output, [None, *output.shape[1:]])
        return output


def _flatten(values: Any, pooled: bool) -> tuple[tf.Tensor, tf.Tensor | None, tf.Tensor]:
    """The values as a vector, the bounds of their bags, and the shape left after pooling.

    Shapes are int32, which stay on the host. Int64 ones would go to a GPU, and be waited for.
    """
    if isinstance(values, tf.RaggedTensor):
        splits = tf.cast(values.row_splits, tf.int64)
        return values.values, splits, tf.shape(splits) - 1
    if isinstance(values, tf.SparseTensor):
        values = tf.sparse.reorder(values)
        bags = tf.range(values.dense_shape[0] + 1)
        splits = tf.searchsorted(values.indices[:, 0], bags, out_type=tf.int64)
        return values.values, splits, tf.shape(splits) - 1
    flat, shape = tf.reshape(values, [-1]), tf.shape(values)
    if not pooled:
        return flat, None, shape
    bags = math.prod((shape[i] for i in range(1, len(values.shape) - 1)), start=shape[0])
    return flat, tf.cast(tf.range(bags + 1) * shape[-1], tf.int64), shape[:-1]


def _flat_weights(
    weights: Any, keys: Any, flat_keys: tf.Tensor, table: Table
) -> tuple[tf.Tensor, tf.Tensor]:
    """A weight for each key, and whether the weights were of another shape.

    Such weights are cut or padded, so that the lookup goes on until all workers know.
    """
    kinds = (tf.RaggedTensor, tf.SparseTensor)
    same_kind = all(isinstance(weights, kind) == isinstance(keys, kind) for kind in kinds)
    if not same_kind or not weights.shape.is_compatible_with(keys.shape):
        raise DenseDemoError(checks.weights_misfit(table))
    ours, theirs = _positions(weights), _positions(keys)
    misfit = tf.not_equal(tf.size(ours), tf.size(theirs))
    misfit |= tf.reduce_any(tf.not_equal(_as_long_as(theirs, ours), theirs))
    return _as_long_as(flat_keys, tf.cast(_flatten(weights, False)[0], tf.float32)), misfit


def _positions(values: Any) -> tf.Tensor:
    """A vector that is equal for two tensors of a kind if their elements lie in the same places."""
    if isinstance(values, tf.RaggedTensor):
        return tf.cast(values.row_splits, tf.int64)
    if isinstance(values, tf.SparseTensor):
        return tf.reshape(tf.sparse.reorder(values).indices, [-1])
    return tf.shape(values)


def _as_long_as(model: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
    cut = vector[: tf.size(model)]
    return tf.concat([cut, tf.zeros([tf.size(model) - tf.size(cut)], cut.dtype)], axis=0)
