"""Turns a layer's dense, ragged, sparse or packed keys into requests, and the answers into outputs."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from densedemo.comm import int64_ops
from densedemo.embedding import checks
from densedemo.embedding.lookup import sequences
from densedemo.embedding.lookup.sequences import KeyOptions
from densedemo.embedding.table import Packed, Table
from densedemo.errors import DenseDemoError
from densedemo.kernels import pooling
from densedemo.kernels.interface import CoreKernels
from densedemo.kernels.requests import COMBINERS, PackedRequest, Request

OUTPUT_NAME = "looked_up"  # of the op that gives a feature's vectors


def tables_under(table: Table | Packed) -> Sequence[Table]:
    return table.tables if isinstance(table, Packed) else [table]


def output_shape(keys: Any, table: Table | Packed, combiner: str | None) -> tuple[int | None, ...]:
    """Takes a tensor or a KerasTensor, and checks that the feature can take it."""
    dtype, shape = tf.as_dtype(keys.dtype), tuple(keys.shape)
    if not (dtype.is_integer or dtype == tf.string):
        raise DenseDemoError(
            f"keys for table {tables_under(table)[0].name!r} must be integers or strings, not {dtype.name}. "
            "Start a functional or Sequential model with keras.Input(shape, dtype='int64')."
        )
    if isinstance(table, Packed):
        _packed_bag_sizes(table, combiner, keys)
        return shape[0], table.width
    if not _is_dense(keys) and len(shape) != 2:
        raise DenseDemoError(
            f"ragged or sparse keys for table {table.name!r} must have two dimensions, but have "
            f"shape {shape}."
        )
    if is_sequence(keys, combiner):
        return shape[0], None, table.width
    if combiner and len(shape) < 2:
        raise DenseDemoError(
            f"a combiner reduces the last axis, but the keys for table {table.name!r} have shape "
            f"{shape}. Add an axis, or leave out the combiner."
        )
    return (*(shape[:-1] if combiner else shape), table.width)


def is_sequence(keys: Any, combiner: str | None) -> bool:
    return not (combiner or _is_dense(keys))


class Feature:
    """One table's keys in one call of a layer, in the form that every engine takes."""

    def __init__(
        self, table: Table, combiner: str | None, keys: Any, weights: Any, options: KeyOptions
    ) -> None:
        self._static_shape, self._options = output_shape(keys, table, combiner), options
        if weights is not None and not combiner:
            raise DenseDemoError(f"weights for table {table.name!r} need a combiner. Give it one.")
        if combiner and weights is None and _is_dense(keys) and keys.shape[-1] == 1:
            keys, combiner = tf.squeeze(keys, -1), None  # every combiner leaves one vector as it is
        flat, splits, self._shape = _flatten(keys, bool(combiner))
        self._sequence_splits = splits if is_sequence(keys, combiner) else None
        splits = splits if combiner else None
        self.weights = misfit = None
        if weights is not None:
            self.weights, misfit = _flat_weights(weights, keys, flat, table)
        bag_size, self._present = keys.shape[-1] if combiner and _is_dense(keys) else None, None
        if options.padding_key is not None:
            (flat, splits), bag_size = (
                self._without_padding(flat, splits, options.padding_key),
                None,
            )
        fixed_weights = None if self.weights is None else tf.stop_gradient(self.weights)
        flat = sequences.hashed(flat, table) if flat.dtype == tf.string else flat
        flat, combiner = tf.cast(flat, tf.int64), combiner or "sum"
        self.request = Request(table, flat, splits, fixed_weights, combiner, bag_size, misfit)

    def samples(self) -> tf.Tensor:
        return self._shape[0] if self._static_shape[:-1] else tf.constant(1)

    def shaped(self, rows: tf.Tensor, name: str | None = OUTPUT_NAME) -> tf.Tensor:
        """Takes the engine's output."""
        width, present = self.request.table.width, self._present
        if present is not None and self.request.splits is None:
            size = tf.stack([tf.size(present, tf.int64), width])
            rows = tf.scatter_nd(tf.where(present), rows, size)
        if self._sequence_splits is not None:
            return self._as_sequences(rows, name)
        output = tf.reshape(rows, tf.concat([self._shape, [width]], axis=0), name=name)
        output.set_shape(self._static_shape)
        return output

    def _without_padding(
        self, flat: tf.Tensor, splits: tf.Tensor | None, padding_key: int | str
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        self._present = present = sequences.is_present(flat, padding_key)
        kept = tf.where(present)[:, 0]
        self.weights = None if self.weights is None else tf.gather(self.weights, kept)
        splits = None if splits is None else tf.searchsorted(kept, splits, out_type=tf.int64)
        return tf.gather(flat, kept), splits

    def _as_sequences(self, rows: tf.Tensor, name: str | None) -> Any:
        with tf.name_scope(sequences.PER_ITEM):
            rows = tf.reshape(rows, [-1, self.request.table.width], name=name)
        output = tf.RaggedTensor.from_row_splits(rows, self._sequence_splits, validate=False)
        if not self._options.ragged:
            return sequences.padded(output)
        if self._present is None:
            return output
        return tf.ragged.boolean_mask(output, output.with_values(self._present))


class PackedFeatures:
    """Dense keys of known bag sizes, for kernels that take them as they are. It adds hardly an op."""

    weights = None

    def __init__(
        self, table: Table | Packed, combiner: str | None, keys: tf.Tensor, kernels: CoreKernels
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
        options: KeyOptions,
        kernels: CoreKernels | None,
    ) -> None:
        self.features: list[Any]
        is_plain = weights is None and _is_dense(keys) and keys.shape.rank and all(keys.shape[1:])
        if kernels and is_plain and options.padding_key is None and keys.dtype != tf.string:
            self.features = [PackedFeatures(table, combiner, keys, kernels)]
        elif isinstance(table, Packed):
            self.features = _take_apart(table, combiner, keys, weights, options)
        else:
            self.features = [Feature(table, combiner, keys, weights, options)]

    def finish(self, rows: Sequence[tf.Tensor]) -> tf.Tensor:
        """Takes the engine's output for each of `features`."""
        if len(rows) == 1:
            output = self.features[0].shaped(rows[0])
        else:
            parts = [f.shaped(own, None) for f, own in zip(self.features, rows, strict=True)]
            output = tf.concat(parts, axis=1)
        if isinstance(output, tf.Tensor) and output.shape[0] == 0 and not tf.executing_eagerly():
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


def _take_apart(
    packed: Packed, combiner: str | None, keys: Any, weights: Any, options: KeyOptions
) -> list[Feature]:
    output_shape(keys, packed, combiner)
    sizes, first = list(_packed_bag_sizes(packed, combiner, keys)), packed.tables[0]
    if weights is not None and not combiner:
        raise DenseDemoError(f"weights for table {first.name!r} need a combiner. Give it one.")
    if weights is not None and not (_is_dense(weights) and weights.shape[1:] == keys.shape[1:]):
        raise DenseDemoError(checks.weights_misfit(first))

    def columns(values: tf.Tensor) -> list[tf.Tensor]:
        return int64_ops.split(tf.reshape(values, [-1, sum(sizes)]), sizes, len(sizes), axis=1)

    by_feature = [None] * len(sizes) if weights is None else columns(weights)
    parts = zip(packed.tables, columns(keys), by_feature, strict=True)
    return [Feature(table, combiner or "sum", own, weighs, options) for table, own, weighs in parts]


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
