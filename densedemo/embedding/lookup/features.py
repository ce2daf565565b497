"""Turns a layer's dense, ragged, sparse or packed keys into requests, and the answers into outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm import int64_ops
from densedemo.embedding import checks
from densedemo.embedding.lookup import sequences
from densedemo.embedding.lookup.structure import InputConfig
from densedemo.embedding.table import Packed, Table
from densedemo.errors import DenseDemoError
from densedemo.kernels import pooling
from densedemo.kernels.interface import CoreKernels, Kernels
from densedemo.kernels.requests import COMBINERS, PackedRequest, Request

# Keys and their weights come as any of these.
Values: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor
OUTPUT_NAME = "looked_up"  # It names the op that gives a feature's vectors.


def tables_under(table: Table | Packed) -> Sequence[Table]:
    """Returns the table of each feature that this stands for."""
    return table.tables if isinstance(table, Packed) else [table]


def output_shape(
    keys: Values | keras.KerasTensor, table: Table | Packed, combiner: str | None
) -> tuple[int | None, ...]:
    """Returns the shape of an input's vectors, and refuses keys that the input cannot take."""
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


def is_sequence(keys: Values | keras.KerasTensor, combiner: str | None) -> bool:
    """Returns whether the keys are lists of any length that are not pooled."""
    return not (combiner or _is_dense(keys))


class Feature:
    """One table's keys in one call of a layer, as the `request` that every engine takes.

    Attributes:
        weights: a vector with one for each key of the request, through which gradients can flow.
    """

    def __init__(
        self, table: Table, config: InputConfig, keys: Values, weights: Values | None
    ) -> None:
        combiner = config.combiner
        self._static_shape = output_shape(keys, table, combiner)
        self._stays_ragged = config.ragged
        _check_weights_have_a_combiner(table, combiner, weights)
        if combiner and weights is None and _is_dense(keys) and keys.shape[-1] == 1:
            keys = tf.squeeze(keys, -1)
            combiner = None  # Every combiner leaves a single vector as it is.
        flat, splits, self._shape = _flatten(keys, bool(combiner))
        self._sequence_splits = splits if is_sequence(keys, combiner) else None
        splits = splits if combiner else None
        bag_size = keys.shape[-1] if combiner and _is_dense(keys) else None

        self.weights = misfit = None
        if weights is not None:
            self.weights, misfit = _flat_weights(weights, keys, flat, table)
        self._present = None  # With a padding key, this is the mask of all other keys.
        if config.padding_key is not None:
            flat, splits = self._without_padding(flat, splits, config.padding_key)
            bag_size = None
        fixed_weights = None if self.weights is None else tf.stop_gradient(self.weights)
        flat = tf.cast(sequences.hashed(flat, table) if flat.dtype == tf.string else flat, tf.int64)
        self.request = Request(
            table, flat, splits, fixed_weights, combiner or "sum", bag_size, misfit
        )

    def samples(self) -> Tensor:
        return self._shape[0] if self._static_shape[:-1] else tf.constant(1)

    def shaped(self, rows: Tensor, name: str | None = OUTPUT_NAME) -> Values:
        """Returns the engine's answer to the request, in the shape of the keys."""
        width = self.request.table.width
        if self._present is not None and self.request.splits is None:
            size = tf.stack([tf.size(self._present, tf.int64), width])
            rows = tf.scatter_nd(tf.where(self._present), rows, size)
        if self._sequence_splits is not None:
            return self._as_sequences(rows, name)
        output = tf.reshape(rows, tf.concat([self._shape, [width]], axis=0), name=name)
        output.set_shape(self._static_shape)
        return output

    def _without_padding(
        self, flat: Tensor, splits: Tensor | None, padding_key: int | str
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the keys that are not padding, and their bags' bounds. It drops the padding's weights."""
        self._present = sequences.is_present(flat, padding_key)
        kept = tf.where(self._present)[:, 0]
        self.weights = None if self.weights is None else tf.gather(self.weights, kept)
        splits = None if splits is None else tf.searchsorted(kept, splits, out_type=tf.int64)
        return tf.gather(flat, kept), splits

    def _as_sequences(self, rows: Tensor, name: str | None) -> Values:
        with tf.name_scope(sequences.PER_ITEM):
            rows = tf.reshape(rows, [-1, self.request.table.width], name=name)
        output = tf.RaggedTensor.from_row_splits(rows, self._sequence_splits, validate=False)
        if not self._stays_ragged:
            return sequences.padded(output)
        if self._present is None:
            return output
        return tf.ragged.boolean_mask(output, output.with_values(self._present))


class PackedFeatures:
    """Dense keys of known bag sizes, for kernels that take them as they are. It adds hardly an op."""

    weights = None

    def __init__(self, config: InputConfig, keys: Tensor, kernels: CoreKernels) -> None:
        table, combiner = config.table, config.combiner
        self._static_shape = output_shape(keys, table, combiner)
        self._keys = keys
        keys = tf.cast(keys, tf.int64)
        if isinstance(table, Packed):
            sizes = _packed_bag_sizes(table, combiner, keys)
            keys = kernels.unpack_keys(keys, sizes)
        else:
            sizes = [keys.shape[-1] if combiner else 1]
        self.request = PackedRequest(tables_under(table), sizes, keys, combiner or "sum")

    def samples(self) -> Tensor:
        return tf.shape(self._keys)[0]

    def shaped(self, rows: Tensor, name: str | None = None) -> Tensor:
        """Returns the engine's answer in the shape of the keys. No op is added to carry a `name`."""
        shape = self._static_shape
        output = rows if len(shape) == 2 else tf.reshape(rows, [-1, *shape[1:]])
        output.set_shape(shape)
        return output


class Input:
    """One input of one call of a layer, with the `features` that it is looked up as."""

    def __init__(
        self, config: InputConfig, keys: Values, weights: Values | None, kernels: Kernels | None
    ) -> None:
        self.features: Sequence[Feature | PackedFeatures]
        is_regular = _is_dense(keys) and keys.shape.rank and all(keys.shape[1:])
        is_plain = weights is None and config.padding_key is None and keys.dtype != tf.string
        if isinstance(kernels, CoreKernels) and is_regular and is_plain:
            self.features = [PackedFeatures(config, keys, kernels)]
        elif isinstance(config.table, Packed):
            self.features = _unpack(config.table, config, keys, weights)
        else:
            self.features = [Feature(config.table, config, keys, weights)]

    def output(self, answers: Sequence[Tensor]) -> Values:
        """Returns the layer's output for this input, given the engine's answer for each feature."""
        if len(answers) == 1:
            output = self.features[0].shaped(answers[0])
        else:
            pairs = zip(self.features, answers, strict=True)
            output = tf.concat([feature.shaped(rows, None) for feature, rows in pairs], axis=1)
        if isinstance(output, tf.Tensor) and output.shape[0] == 0 and not tf.executing_eagerly():
            # Keras does not reduce a loss that is known to be empty, and then cannot add penalties.
            return tf.compat.v1.placeholder_with_default(output, [None, *output.shape[1:]])
        return output


def _is_dense(keys: Values | keras.KerasTensor) -> bool:
    composite = isinstance(keys, tf.RaggedTensor | tf.SparseTensor)
    return not (composite or getattr(keys, "ragged", False) or getattr(keys, "sparse", False))


def _check_weights_have_a_combiner(
    table: Table, combiner: str | None, weights: Values | None
) -> None:
    if weights is not None and not combiner:
        raise DenseDemoError(f"weights for table {table.name!r} need a combiner. Give it one.")


def _packed_bag_sizes(
    packed: Packed, combiner: str | None, keys: Values | keras.KerasTensor
) -> Sequence[int]:
    """Returns the size of each feature's bags, and refuses keys of another form."""
    count = len(packed.tables)
    first = packed.tables[0].name
    sample_shape = tuple(keys.shape)[1:]
    if sizes := packed.bag_sizes:
        fits = sample_shape == (sum(sizes),)
        wanted = f"[samples, {sum(sizes)}]"
    else:
        size = sample_shape[1] if len(sample_shape) == 2 else 1
        sizes = [size] * count
        fits = bool(size) and sample_shape in ((count,), (count, size))
        wanted = f"[samples, {count}] or [samples, {count}, keys in a bag]"
    if not (_is_dense(keys) and fits):
        raise DenseDemoError(
            f"the keys for the tables packed with {first!r} must be one dense tensor of shape {wanted}, "
            f"but have shape {tuple(keys.shape)}. All sizes but the first must be known, and above 0. "
            "Ragged and sparse keys go beside it, each with its own table."
        )
    if max(sizes) > 1 and not combiner:
        raise DenseDemoError(
            f"the tables packed with {first!r} have several keys a sample, and so need a combiner "
            f"({', '.join(COMBINERS)})."
        )
    return sizes


def _unpack(
    packed: Packed, config: InputConfig, keys: Values, weights: Values | None
) -> list[Feature]:
    """Returns a feature for each of the packed tables, where the kernels cannot take them as one."""
    output_shape(keys, packed, config.combiner)
    sizes = list(_packed_bag_sizes(packed, config.combiner, keys))
    first = packed.tables[0]
    _check_weights_have_a_combiner(first, config.combiner, weights)
    if weights is not None and not (_is_dense(weights) and weights.shape[1:] == keys.shape[1:]):
        raise DenseDemoError(checks.weights_misfit(first))

    def columns(values: Tensor) -> list[Tensor]:
        return int64_ops.split(tf.reshape(values, [-1, sum(sizes)]), sizes, len(sizes), axis=1)

    pooled = replace(config, combiner=config.combiner or "sum")
    weight_columns = [None] * len(sizes) if weights is None else columns(weights)
    return [
        Feature(table, pooled, its_keys, its_weights)
        for table, its_keys, its_weights in zip(
            packed.tables, columns(keys), weight_columns, strict=True
        )
    ]


def _flatten(values: Values, pooled: bool) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns the values as a vector, the bounds of their bags, and the shape left after pooling.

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
    weights: Values, keys: Values, flat_keys: Tensor, table: Table
) -> tuple[Tensor, Tensor]:
    """Returns a weight for each key, and whether the weights were of another shape.

    Such weights are cut or padded, so that the lookup goes on until all workers know.
    """
    kinds = (tf.RaggedTensor, tf.SparseTensor)
    same_kind = all(isinstance(weights, kind) == isinstance(keys, kind) for kind in kinds)
    if not same_kind or not weights.shape.is_compatible_with(keys.shape):
        raise DenseDemoError(checks.weights_misfit(table))
    of_weights, of_keys = _positions(weights), _positions(keys)
    misfit = tf.not_equal(tf.size(of_weights), tf.size(of_keys))
    misfit |= tf.reduce_any(tf.not_equal(_as_long_as(of_keys, of_weights), of_keys))
    return _as_long_as(flat_keys, tf.cast(_flatten(weights, False)[0], tf.float32)), misfit


def _positions(values: Values) -> Tensor:
    """Returns a vector that is equal for two tensors of a kind if their elements lie in the same places."""
    if isinstance(values, tf.RaggedTensor):
        return tf.cast(values.row_splits, tf.int64)
    if isinstance(values, tf.SparseTensor):
        return tf.reshape(tf.sparse.reorder(values).indices, [-1])
    return tf.shape(values)


def _as_long_as(model: Tensor, vector: Tensor) -> Tensor:
    """Returns the vector, cut or padded with zeros to the size of `model`."""
    cut = vector[: tf.size(model)]
    return tf.concat([cut, tf.zeros([tf.size(model) - tf.size(cut)], cut.dtype)], axis=0)
