"""A checkpoint's tables, whole, in stock TensorFlow ops."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from densedemo.checkpoint import state
from densedemo.checkpoint.format.deltas import are_among
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.embedding import checks
from densedemo.embedding.placement.row_wise import RowWise
from densedemo.embedding.pooling import pool
from densedemo.embedding.request import Request
from densedemo.embedding.table import Initializer, Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.interface import ShardSpec
from densedemo.kernels.portable.shard import initial_values
from densedemo.runtime.host import machine
from densedemo.serving import quantization
from densedemo.serving.tracing import traced_once


def check_room(checkpoint: Checkpoint) -> None:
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

    `variables` are the matrices of `quantization.encode`, and then a growing table's keys. Such a table
    ends in a spare row, so that every search lands on one. Traced code never reads the variables
    themselves, but `held`: their values at one moment.
    """

    def __init__(
        self, table: Table, initializer: Initializer, keys: np.ndarray, quantize: str | None
    ) -> None:
        """`keys` are those of a growing table, ascending. The rows are zeros until they are written."""
        self.table, self.keys = table, keys
        self._spec = ShardSpec.of(
            initializer.given_to(table), RowWise(1), 0, initializer.stream, ""
        )
        self.length = table.rows or len(keys)
        count, one_row = table.rows or len(keys) + 1, np.zeros((1, table.width), np.float32)
        self._matrices = [
            tf.Variable(tf.zeros([count, m.shape[1]], m.dtype), False, shape=[None, m.shape[1]])
            for m in quantization.encode(one_row, quantize, table.name)
        ]
        self.variables = list(self._matrices)
        if not table.rows:
            self.variables.append(tf.Variable(np.append(keys, 2**63 - 1), False, shape=[None]))

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        return keys - self.table.first_key if self.table.rows else np.searchsorted(self.keys, keys)

    def keys_of(self, rows: np.ndarray) -> np.ndarray:
        return rows + self.table.first_key if self.table.rows else self.keys[rows]

    def write(self, rows: np.ndarray, matrices: Sequence[np.ndarray]) -> None:
        for variable, values in zip(self._matrices, matrices, strict=True):
            tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=values)

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        return [variable.sparse_read(rows).numpy() for variable in self._matrices]

    def answer(self, request: Request, held: Sequence[tf.Tensor], strict: bool) -> tf.Tensor:
        """With `strict`, a key outside a fixed table is an error."""
        table, spec, guards = self.table, self._spec, []
        if request.misfit is not None:
            guards.append(tf.debugging.Assert(~request.misfit, [checks.weights_misfit(table)]))
        complaint = f"keys outside the fixed table {table.name}:"
        with tf.control_dependencies(guards):
            return _look_up(
                request.keys,
                request.splits,
                request.weights,
                None if table.rows else held[-1],
                tf.constant([table.first_key, spec.seed], tf.int64),
                tf.constant(complaint) if table.rows and strict else None,
                tf.constant(spec.unit, tf.float32),
                *held[: len(self._matrices)],
                normal=spec.normal,
                combiner=request.combiner,
            )

    def change_specs(self) -> list[tf.TensorSpec]:
        """The types and shapes of what `changes_since` gives for this table."""
        keys = tf.TensorSpec([None], tf.int64)
        return [*(tf.TensorSpec(m.shape, m.dtype) for m in self._matrices), keys, keys]

    def changed(self, held: Sequence[tf.Tensor], changes: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """New values for `variables`, from what `changes_since` gave."""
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
    infos, pieces = checkpoint.manifest.tables, defaultdict(list)
    growing = {table.name for table in tables if not table.rows}
    for number, keys, _ in checkpoint.rows(
        only={i for i, info in enumerate(infos) if info.name in growing}
    ):
        pieces[infos[number].name].append(keys.copy())
    initializers, frozen = state.initializers_in(checkpoint.manifest), []
    for table in tables:
        keys = np.sort(np.concatenate([np.zeros(0, np.int64), *pieces.pop(table.name, [])]))
        frozen.append(FrozenTable(table, initializers[table.name], keys, quantize))
    for each, keys, matrices in _pieces(checkpoint, frozen, quantize):
        each.write(each.rows_of(keys), matrices)
    return frozen


def changes_since(
    older: Checkpoint, tables: Sequence[FrozenTable], quantize: str | None
) -> list[list[np.ndarray]]:
    """For each table: the matrices of the rows that differ, their keys, and the keys that are gone.

    Keys ascend.
    """
    differs = {each: np.ones(each.length, bool) for each in tables}
    gone = {each: [np.zeros(0, np.int64)] for each in tables}
    for each, keys, matrices in _pieces(older, tables, quantize):
        stays = np.ones(len(keys), bool) if each.table.rows else are_among(keys, each.keys)
        rows = each.rows_of(keys[stays])
        pairs = zip(each.read(rows), matrices, strict=True)
        differs[each][rows] = np.any([(now != then[stays]).any(1) for now, then in pairs], axis=0)
        gone[each].append(keys[~stays])
    changed = {each: np.flatnonzero(differs[each]) for each in tables}
    return [
        [*each.read(rows), each.keys_of(rows), np.sort(np.concatenate(gone[each]))]
        for each, rows in changed.items()
    ]


def _pieces(
    checkpoint: Checkpoint, tables: Sequence[FrozenTable], quantize: str | None
) -> Iterator[tuple[FrozenTable, np.ndarray, list[np.ndarray]]]:
    by_name = {each.table.name: each for each in tables}
    for number, keys, (values, *_) in checkpoint.rows():
        name = checkpoint.manifest.tables[number].name
        yield by_name[name], keys, quantization.encode(values, quantize, name)


@traced_once
def _look_up(
    keys: tf.Tensor,
    splits: tf.Tensor | None,
    weights: tf.Tensor | None,
    stored_keys: tf.Tensor | None,
    first_key_and_seed: tf.Tensor,
    complaint: tf.Tensor | None,
    unit: tf.Tensor,
    *matrices: tf.Tensor,
    normal: bool,
    combiner: str,
) -> tf.Tensor:
    """A fixed table has no `stored_keys`. With a `complaint`, a key without a row is an error."""
    (first_key, seed), width = tf.unstack(first_key_and_seed, 2), matrices[0].shape[1]
    if stored_keys is None:
        last_key = first_key + (tf.shape(matrices[0], tf.int64)[0] - 1)
        rows = tf.maximum(tf.minimum(keys, last_key), first_key) - first_key
        found = tf.equal(rows + first_key, keys)
    else:
        rows, found = _search(stored_keys, keys)
    unseen = tf.where(~found)
    unseen_keys, guards = tf.gather(keys, unseen[:, 0]), []
    if complaint is not None:
        guards = [tf.debugging.Assert(tf.size(unseen_keys) == 0, [complaint, unseen_keys])]
    with tf.control_dependencies(guards):
        fresh = initial_values(unseen_keys, width, seed, normal, unit)
        stored = quantization.decode(*(tf.gather(matrix, rows) for matrix in matrices))
        vectors = tf.tensor_scatter_nd_update(stored, unseen, fresh)
    return pool(vectors, Request(Table("any", width), keys, splits, weights, combiner))


@traced_once
def _merged(gone: tf.Tensor, *old_then_new: tf.Tensor) -> list[tf.Tensor]:
    """A growing table with new rows put in, and without those that are gone. Each half ends in its keys."""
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


def _search(ascending: tf.Tensor, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A row for each key, and whether it is the key's own. The last one is spare."""
    rows = tf.searchsorted(ascending, keys, out_type=tf.int64)
    return rows, tf.equal(tf.gather(ascending, rows), keys) & (
        rows + 1 < tf.size(ascending, tf.int64)
    )
