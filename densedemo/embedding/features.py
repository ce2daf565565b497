"""Turns a layer's dense, ragged, sparse or packed keys into requests, and the answers into outputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from densedemo.comm import int64_ops
from densedemo.embedding import checks, pooling
from densedemo.embedding.kernels.interface import Kernels
from densedemo.embedding.request import COMBINERS, PackedRequest, Request
from densedemo.embedding.table import Packed, Table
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
        self.tables: list[Table | Packed] = self.flatten(tables, "tables")
        if not self.tables or not all(isinstance(t, Table | Packed) for t in self.tables):
            raise DenseDemoError(
                "Embedding takes a densedemo.Table, or a list or dict of them. A densedemo.Packed "
                "may stand for a table."
            )
        same = combiner is None or isinstance(combiner, str)
        self.combiners = (
            [combiner] * len(self.names) if same else self.optional(combiner, "combiner")
        )
        for table, name in zip(self.tables, self.combiners, strict=True):
            if isinstance(table, Packed) and isinstance(name, list | tuple | Mapping):
                raise DenseDemoError("a Packed takes one combiner. Make one Packed for each.")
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


def tables_under(table: Table | Packed) -> Sequence[Table]:
    return table.tables if isinstance(table, Packed) else [table]


def output_shape(keys: Any, table: Table | Packed, combiner: str | None) -> tuple[int | None, ...]:
    """Takes a tensor or a KerasTensor, and checks that the feature can take it."""
    dtype, shape = tf.as_dtype(keys.dtype), tuple(keys.shape)
    if not dtype.is_integer:
        raise DenseDemoError(
            f"keys for table {tables_under(table)[0].name!r} must be integers, not {dtype.name}. Start a "
            "functional or Sequential model with keras.Input(shape, dtype='int64')."
        )
    if isinstance(table, Packed):
        _packed_bag_sizes(table, combiner, keys)
        return shape[0], table.width
    if not _is_dense(keys) and (not combiner or len(shape) != 2):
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
    """One table's keys in one call of a layer, in the form that every engine takes."""

    def __init__(self, table: Table, combiner: str | None, keys: Any, weights: Any) -> None:
        self._static_shape = output_shape(keys, table, combiner)
        if weights is not None and not combiner:
            raise DenseDemoError(f"weights for table {table.name!r} need a combiner. Give it one.")
        if combiner and weights is None and _is_dense(keys) and keys.shape[-1] == 1:
            keys, combiner = tf.squeeze(keys, -1), None  # every combiner leaves one vector as it is
        flat, splits, self._shape = _flatten(keys, bool(combiner))
        self.weights = misfit = None
        if weights is not None:
            self.weights, misfit = _flat_weights(weights, keys, flat, table)
        fixed_weights = None if self.weights is None else tf.stop_gradient(self.weights)
        bag_size = keys.shape[-1] if combiner and _is_dense(keys) else None
        flat, combiner = tf.cast(flat, tf.int64), combiner or "sum"
        self.request = Request(table, flat, splits, fixed_weights, combiner, bag_size, misfit)

    def samples(self) -> tf.Tensor:
        return self._shape[0] if self._static_shape[:-1] else tf.constant(1)

    def shaped(self, rows: tf.Tensor, name: str | None = OUTPUT_NAME) -> tf.Tensor:
        """Takes the engine's output."""
        shape = tf.concat([self._shape, [self.request.table.width]], axis=0)
        output = tf.reshape(rows, shape, name=name)
        output.set_shape(self._static_shape)
        return output


class PackedFeatures:
    """Dense keys of known bag sizes, for kernels that take them as they are. It adds hardly an op."""

    weights = None

    def __init__(
        self, table: Table | Packed, combiner: str | None, keys: tf.Tensor, kernels: Kernels
    ) -> None:
        self._static_shape, self._keys = output_shape(keys, table, combiner), keys
        keys = tf.cast(keys, tf.int64)
        if isinstance(table, Packed):
            sizes = _packed_bag_sizes(table, combiner, keys)
            keys = kernels.unpack_keys(keys, sizes)
        else:
            sizes = [keys.shape[-1] if combiner else 1]
        self.request = PackedRequest(tables_under(table), sizes, keys, combiner or "sum")

    def samples(self) -> tf.Tensor:
        return tf.shape(self._keys)[0]

    def shaped(self, rows: tf.Tensor) -> tf.Tensor:
        shape = self._static_shape
        output = rows if len(shape) == 2 else tf.reshape(rows, [-1, *shape[1:]])
        output.set_shape(shape)
        return output


class Input:
    """One input of one call of a layer. `kernels` are given if they take packed requests."""

    def __init__(
        self,
        table: Table | Packed,
        combiner: str | None,
        keys: Any,
        weights: Any,
        kernels: Kernels | None,
    ) -> None:
        self.features: list[Any]
        is_plain = weights is None and _is_dense(keys) and keys.shape.rank and all(keys.shape[1:])
        if kernels and is_plain:
            self.features = [PackedFeatures(table, combiner, keys, kernels)]
        elif isinstance(table, Packed):
            self.features = _take_apart(table, combiner, keys, weights)
        else:
            self.features = [Feature(table, combiner, keys, weights)]

    def finish(self, rows: Sequence[tf.Tensor]) -> tf.Tensor:
        """Takes the engine's output for each of `features`."""
        if len(rows) == 1:
            output = self.features[0].shaped(rows[0])
        else:
            parts = [f.shaped(own, None) for f, own in zip(self.features, rows, strict=True)]
            output = tf.concat(parts, axis=1)
        if output.shape[0] == 0 and not tf.executing_eagerly():
            # Keras does not reduce a loss that is known to be empty, and then cannot add penalties.
            return tf.compat.v1.placeholder_with_default(output, [None, *output.shape[1:]])
        return output


def _is_dense(keys: Any) -> bool:
    composite = isinstance(keys, tf.RaggedTensor | tf.SparseTensor)
    return not (composite or getattr(keys, "ragged", False) or getattr(keys, "sparse", False))


def _packed_bag_sizes(packed: Packed, combiner: str | None, keys: Any) -> Sequence[int]:
    count, first, rest = len(packed.tables), packed.tables[0].name, tuple(keys.shape)[1:]
    sizes = packed.bag_sizes or [rest[1] or 0 if len(rest) == 2 else 1] * count
    forms = [(sum(sizes),)] if packed.bag_sizes else [(count,), (count, sizes[0])]
    if not (_is_dense(keys) and rest in forms and all(sizes)):
        wanted = f"[samples, {count}] or [samples, {count}, keys in a bag]"
        raise DenseDemoError(
            f"the keys for the tables packed with {first!r} must be one dense tensor of shape "
            f"{f'[samples, {sum(sizes)}]' if packed.bag_sizes else wanted}, but have shape "
            f"{tuple(keys.shape)}. All sizes but the first must be known, and above 0. Ragged and sparse "
            "keys go beside it, each with its own table."
        )
    if max(sizes) > 1 and not combiner:
        raise DenseDemoError(
            f"the tables packed with {first!r} have several keys a sample, and so need a combiner "
            f"({', '.join(COMBINERS)})."
        )
    return sizes


def _take_apart(packed: Packed, combiner: str | None, keys: Any, weights: Any) -> list[Feature]:
    output_shape(keys, packed, combiner)
    sizes, first = list(_packed_bag_sizes(packed, combiner, keys)), packed.tables[0]
    if weights is not None and not combiner:
        raise DenseDemoError(f"weights for table {first.name!r} need a combiner. Give it one.")
    if weights is not None and not (_is_dense(weights) and weights.shape[1:] == keys.shape[1:]):
        raise DenseDemoError(checks.weights_misfit(first))

    def columns(values: tf.Tensor) -> list[tf.Tensor]:
        return int64_ops.split(tf.reshape(values, [-1, sum(sizes)]), sizes, len(sizes), axis=1)

    by_feature = [None] * len(sizes) if weights is None else columns(weights)
    combiners = [combiner or "sum"] * len(sizes)
    return list(map(Feature, packed.tables, combiners, columns(keys), by_feature))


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
    return flat, pooling.even_splits(bags, shape[-1]), shape[:-1]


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
