"""A checkpoint's tables, whole, in stock TensorFlow ops."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.checkpoint import contents
from densedemo.checkpoint.format.deltas import are_among
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.embedding import checks
from densedemo.embedding.table import Initializer, Table, spec_of
from densedemo.errors import DenseDemoError
from densedemo.kernels.pooling import pool
from densedemo.kernels.portable.shard import initial_values
from densedemo.kernels.requests import Request
from densedemo.runtime.host import machine
from densedemo.serving.tracing import traced_once

_LEVELS = 255  # of a value in int8


def check_room(checkpoint: Checkpoint) -> None:
    """Refuses a checkpoint whose tables would not fit in this host's memory."""
    manifest = checkpoint.manifest
    sizes = [manifest.row_count(i) * (4 * t.width + 16) for i, t in enumerate(manifest.tables)]
    if sum(sizes) > (limit := machine.memory_limit_bytes(stated_gb=None)):
        raise DenseDemoError(
            f"a SavedModel holds whole tables, which need {sum(sizes) / 2**30:,.1f} GB here, and this "
            f"host has {limit / 2**30:,.1f} GB. Use a larger host, or `densedemo predict` on several. "
            "DENSEDEMO_MEMORY_LIMIT_GB states another limit."
        )


class FrozenTable:
    """Rows in the order of their keys. A key without a row reads its initial value, as in evaluation.

    `variables` are the matrices of `encode`, and then a growing table's keys. Such a table
    ends in a spare row, so that every search lands on one. Traced code never reads the variables
    themselves, but `held`: their values at one moment.
    """

    def __init__(
        self, table: Table, initializer: Initializer, keys: Array, quantize: str | None
    ) -> None:
        """Takes the keys of a growing table in ascending order. The rows are zeros until they are written."""
        self.table, self.keys, self._quantize = table, keys, quantize
        self._spec = spec_of(initializer.given_to(table), initializer.stream)
        self.length = table.rows or len(keys)
        count = table.rows or len(keys) + 1
        self._matrices = [
            tf.Variable(tf.zeros([count, m.shape[1]], m.dtype), False, shape=[None, m.shape[1]])
            for m in self.encode(np.zeros((1, table.width), np.float32))
        ]
        self.variables = list(self._matrices)
        if not table.rows:
            self.variables.append(tf.Variable(np.append(keys, 2**63 - 1), False, shape=[None]))

    def encode(self, values: Array) -> list[Array]:
        """Returns the matrices that store these rows. In int8, each row has a minimum and a scale."""
        if self._quantize == "fp16":
            if (largest := np.abs(values).max(initial=0)) > np.finfo(np.float16).max:
                raise DenseDemoError(
                    f"table {self.table.name!r} has values up to {largest:g}, too large for fp16. Use int8."
                )
            return [values.astype(np.float16)]
        if self._quantize == "int8":
            lowest = values.min(axis=1, keepdims=True)
            scale = (values.max(axis=1, keepdims=True) - lowest) / np.float32(_LEVELS)
            levels = np.rint((values - lowest) / np.where(scale > 0, scale, 1))
            return [levels.clip(0, _LEVELS).astype(np.uint8), np.hstack([lowest, scale])]
        return [values]

    def rows_of(self, keys: Array) -> Array:
        return keys - self.table.first_key if self.table.rows else np.searchsorted(self.keys, keys)

    def keys_of(self, rows: Array) -> Array:
        return rows + self.table.first_key if self.table.rows else self.keys[rows]

    def write(self, keys: Array, values: Array) -> None:
        rows = self.rows_of(keys)
        for variable, matrix in zip(self._matrices, self.encode(values), strict=True):
            tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=matrix)

    def read(self, rows: Array) -> list[Array]:
        return [variable.sparse_read(rows).numpy() for variable in self._matrices]

    def answer(self, request: Request, held: Sequence[Tensor], strict: bool) -> Tensor:
        """Returns a request's vectors. With `strict`, a key outside a fixed table is an error."""
        table, spec = self.table, self._spec
        guards = []
        if request.misfit is not None:
            guards.append(tf.debugging.Assert(~request.misfit, [checks.weights_misfit(table)]))
        complaint = f"keys outside the fixed table {table.name}:"
        with tf.control_dependencies(guards):
            return _look_up(
                request.keys,
                request.splits,
                request.weights,
                None if table.rows else held[-1],
                tf.constant([table.first_key, spec.signed_seed], tf.int64),
                tf.constant(complaint) if table.rows and strict else None,
                tf.constant(spec.unit, tf.float32),
                *held[: len(self._matrices)],
                normal=spec.normal,
                combiner=request.combiner,
            )

    def change_specs(self) -> list[tf.TensorSpec]:
        """Returns the types and shapes of what `changes_since` gives for this table."""
        keys = tf.TensorSpec([None], tf.int64)
        return [*(tf.TensorSpec(m.shape, m.dtype) for m in self._matrices), keys, keys]

    def changed(self, held: Sequence[Tensor], changes: Sequence[Tensor]) -> list[Tensor]:
        """Returns new values for `variables`, from what `changes_since` gave."""
        *matrices, keys, gone = changes
        if not self.table.rows:
            return _merged(gone, *held, *matrices, keys)
        rows = tf.expand_dims(keys - self.table.first_key, 1)
        return [
            tf.tensor_scatter_nd_update(old, rows, new)
            for old, new in zip(held, matrices, strict=True)
        ]


def freeze(
    checkpoint: Checkpoint, tables: Sequence[Table], quantize: str | None
) -> list[FrozenTable]:
    """Reads the checkpoint's rows in two passes, however many tables it has: keys, and then values."""
    infos = checkpoint.manifest.tables
    growing = {table.name for table in tables if not table.rows}
    numbers = {number for number, info in enumerate(infos) if info.name in growing}
    pieces = defaultdict(list)
    for number, keys, _ in checkpoint.rows(only=numbers):
        pieces[infos[number].name].append(keys.copy())
    initializers = contents.initializers_in(checkpoint.manifest)
    by_name = {}
    for table in tables:
        keys = np.sort(np.concatenate([np.zeros(0, np.int64), *pieces.pop(table.name, [])]))
        by_name[table.name] = FrozenTable(table, initializers[table.name], keys, quantize)
    for number, keys, (values, *_) in checkpoint.rows():
        by_name[infos[number].name].write(keys, values)
    return list(by_name.values())


def changes_since(older: Checkpoint, tables: Sequence[FrozenTable]) -> list[list[Array]]:
    """Returns for each table the matrices of the rows that differ, their keys, and the keys that are gone.

    The keys are in ascending order.
    """
    by_name = {frozen.table.name: frozen for frozen in tables}
    differs = {frozen: np.ones(frozen.length, bool) for frozen in tables}
    gone = {frozen: [np.zeros(0, np.int64)] for frozen in tables}
    for number, keys, (values, *_) in older.rows():
        frozen = by_name[older.manifest.tables[number].name]
        stays = np.ones(len(keys), bool) if frozen.table.rows else are_among(keys, frozen.keys)
        rows = frozen.rows_of(keys[stays])
        pairs = zip(frozen.read(rows), frozen.encode(values), strict=True)
        differs[frozen][rows] = np.any([(now != then[stays]).any(1) for now, then in pairs], axis=0)
        gone[frozen].append(keys[~stays])
    changed = {frozen: np.flatnonzero(differs[frozen]) for frozen in tables}
    return [
        [*frozen.read(rows), frozen.keys_of(rows), np.sort(np.concatenate(gone[frozen]))]
        for frozen, rows in changed.items()
    ]


@traced_once
def _look_up(
    keys: Tensor,
    splits: Tensor | None,
    weights: Tensor | None,
    stored_keys: Tensor | None,
    first_key_and_seed: Tensor,
    complaint: Tensor | None,
    unit: Tensor,
    *matrices: Tensor,
    normal: bool,
    combiner: str,
) -> Tensor:
    """Returns the pooled vectors of these keys.

    A fixed table has no `stored_keys`. With a `complaint`, a key without a row is an error.
    """
    first_key, seed = tf.unstack(first_key_and_seed, 2)
    width = matrices[0].shape[1]
    if stored_keys is None:
        last_key = first_key + (tf.shape(matrices[0], tf.int64)[0] - 1)
        rows = tf.maximum(tf.minimum(keys, last_key), first_key) - first_key
        found = tf.equal(rows + first_key, keys)
    else:
        rows, found = _search(stored_keys, keys)
    unseen = tf.where(~found)
    unseen_keys = tf.gather(keys, unseen[:, 0])
    guards = []
    if complaint is not None:
        guards = [tf.debugging.Assert(tf.size(unseen_keys) == 0, [complaint, unseen_keys])]
    with tf.control_dependencies(guards):
        fresh = initial_values(unseen_keys, width, seed, normal, unit)
        stored = _decode(*(tf.gather(matrix, rows) for matrix in matrices))
        vectors = tf.tensor_scatter_nd_update(stored, unseen, fresh)
    return pool(vectors, Request(Table("any", width), keys, splits, weights, combiner))


def _decode(stored: Tensor, ranges: Tensor | None = None) -> Tensor:
    """Returns float32 rows from the matrices that `FrozenTable.encode` gave."""
    values = tf.cast(stored, tf.float32)
    return values if ranges is None else ranges[:, :1] + ranges[:, 1:] * values


@traced_once
def _merged(gone: Tensor, *old_then_new: Tensor) -> list[Tensor]:
    """Returns a growing table with the new rows put in, and without the keys that are `gone`.

    The old table's tensors come first and then the new rows', and each half ends in its keys.
    """
    half = len(old_then_new) // 2
    held, changes = old_then_new[:half], old_then_new[half:]
    keys = changes[-1]
    rows, found = _search(held[-1], tf.concat([keys, gone], 0))
    dropped = tf.math.unsorted_segment_sum(tf.cast(found, tf.int32), rows, tf.size(held[-1]))
    kept = tf.where(tf.equal(dropped, 0))[:, 0]
    kept_keys = tf.gather(held[-1], kept)
    places = [
        tf.range(tf.size(kept)) + tf.searchsorted(keys, kept_keys, "right"),
        tf.range(tf.size(keys)) + tf.searchsorted(kept_keys, keys, "left"),
    ]
    pairs = zip(held, changes, strict=True)
    return [tf.dynamic_stitch(places, [tf.gather(old, kept), new]) for old, new in pairs]


def _search(ascending: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a row for each key, and whether it is that key's own. The table's last row is a spare."""
    rows = tf.searchsorted(ascending, keys, out_type=tf.int64)
    is_stored = tf.equal(tf.gather(ascending, rows), keys)
    return rows, is_stored & (rows + 1 < tf.size(ascending, tf.int64))
