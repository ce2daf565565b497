"""A checkpoint's tables, whole, in the variables of a SavedModel and in stock ops.

An updatable table keeps the rows that have changed in a small *overlay*, so that an update need not copy
the others. Once the overlay has grown large, an update folds it into the table.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.checkpoint.format.deltas import are_among
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.runtime.host import machine
from densedemo.serving import quantization
from densedemo.serving.tables import Changes
from densedemo.serving.tracing import traced_once

_LAST_KEY = 2**63 - 1
_ROWS_FOR_EACH_IN_THE_OVERLAY = 8  # at least, or it is folded in


class FrozenTables:
    """The `Tables` that a SavedModel holds itself."""

    def __init__(
        self, checkpoint: Checkpoint, tables: Sequence[Table], quantize: str | None, updatable: bool
    ) -> None:
        """Reads the checkpoint's rows in two passes, however many tables it has: keys, and then values."""
        _check_room(checkpoint)
        infos = checkpoint.manifest.tables
        growing = {table.name for table in tables if not table.rows}
        numbers = {number for number, info in enumerate(infos) if info.name in growing}
        pieces = defaultdict(list)
        for number, keys, _ in checkpoint.rows(only=numbers):
            pieces[infos[number].name].append(keys.copy())
        self._tables: dict[str, _FrozenTable] = {}
        for table in tables:
            keys = np.sort(np.concatenate([np.zeros(0, np.int64), *pieces.pop(table.name, [])]))
            self._tables[table.name] = _FrozenTable(table, keys, quantize, updatable)
        for number, keys, (values, *_) in checkpoint.rows():
            self._tables[infos[number].name].write(keys, values)
        counts = {name: len(frozen.variables) for name, frozen in self._tables.items()}
        ends = zip(counts, accumulate(counts.values()), strict=True)
        self._places = {name: slice(end - counts[name], end) for name, end in ends}
        self.variables = list(chain(*(frozen.variables for frozen in self._tables.values())))
        self.update_inputs: dict[str, tf.TensorSpec] = {}

    def find(self, table: Table, keys: Tensor, held: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        frozen = self._tables[table.name]
        return _find(keys, frozen.first_key(), *held[self._places[table.name]], parts=frozen.parts)

    def some_keys(self, table: Table) -> Array:
        return self._tables[table.name].keys

    def changes_since(self, older: Checkpoint, folder: Path) -> Changes:
        """A table's arrays are the matrices of the rows that differ, their keys, and the keys that went.

        The keys are in ascending order.
        """
        differs = {name: np.ones(frozen.length, bool) for name, frozen in self._tables.items()}
        gone = {name: [np.zeros(0, np.int64)] for name in self._tables}
        for number, keys, (values, *_) in older.rows():
            frozen = self._tables[name := older.manifest.tables[number].name]
            stays = np.ones(len(keys), bool) if frozen.table.rows else are_among(keys, frozen.keys)
            rows = frozen.rows_of(keys[stays])
            pairs = zip(frozen.read(rows), frozen.encode(values), strict=True)
            differs[name][rows] = np.any(
                [(now != then[stays]).any(1) for now, then in pairs], axis=0
            )
            gone[name].append(keys[~stays])
        arrays = {}
        for i, (name, frozen) in enumerate(self._tables.items()):
            rows, gone_keys = np.flatnonzero(differs[name]), np.sort(np.concatenate(gone[name]))
            arrays[f"table_{i}"] = [*frozen.read(rows), frozen.keys_of(rows), gone_keys]
        changed, removed = (sum(len(each[i]) for each in arrays.values()) for i in (-2, -1))
        return Changes(changed, removed, arrays)

    def change_specs(self) -> dict[str, list[tf.TensorSpec]]:
        keys = tf.TensorSpec([None], tf.int64)
        return {
            f"table_{i}": [*(tf.TensorSpec(m.shape, m.dtype) for m in frozen.matrices), keys, keys]
            for i, frozen in enumerate(self._tables.values())
        }

    def changed(
        self,
        held: Sequence[Tensor],
        arrays: Mapping[str, Sequence[Tensor]],
        inputs: Mapping[str, Tensor],
    ) -> list[Tensor]:
        values = []
        for i, (name, frozen) in enumerate(self._tables.items()):
            tensors = *held[self._places[name]], *arrays[f"table_{i}"]
            values += _changed(frozen.first_key(), *tensors, parts=frozen.parts)
        return values


class _FrozenTable:
    """Rows in the order of their keys.

    Its `variables` are the matrices of `encode`, a growing table's keys, and then the overlay: matrices, a
    column that is 0 for a key which is gone, and keys. Whatever has keys ends in a spare row, so that
    every search lands on one.

    Attributes:
        parts: how many of the variables come before the overlay.
    """

    def __init__(self, table: Table, keys: Array, quantize: str | None, updatable: bool) -> None:
        """Takes the keys of a growing table in ascending order. The rows are zeros until they are written."""
        self.table, self.keys, self._quantize = table, keys, quantize
        self.length = table.rows or len(keys)
        one_row = self.encode(np.zeros((1, table.width), np.float32))
        count = table.rows or len(keys) + 1
        self.matrices = [_variable(tf.zeros([count, m.shape[1]], m.dtype)) for m in one_row]
        self.variables = list(self.matrices)
        if not table.rows:
            self.variables.append(_variable(np.append(keys, _LAST_KEY)))
        self.parts = len(self.variables)
        if updatable:
            overlay = *one_row, np.zeros((1, 1), np.uint8), np.array([_LAST_KEY])
            self.variables += map(_variable, overlay)

    def first_key(self) -> Tensor | None:
        return tf.constant(self.table.first_key, tf.int64) if self.table.rows else None

    def encode(self, values: Array) -> list[Array]:
        return quantization.encode(values, self._quantize, self.table.name)

    def rows_of(self, keys: Array) -> Array:
        return keys - self.table.first_key if self.table.rows else np.searchsorted(self.keys, keys)

    def keys_of(self, rows: Array) -> Array:
        return rows + self.table.first_key if self.table.rows else self.keys[rows]

    def write(self, keys: Array, values: Array) -> None:
        rows = self.rows_of(keys)
        for variable, matrix in zip(self.matrices, self.encode(values), strict=True):
            tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=matrix)

    def read(self, rows: Array) -> list[Array]:
        return [variable.sparse_read(rows).numpy() for variable in self.matrices]


def _variable(value: Tensor) -> tf.Variable:
    return tf.Variable(value, False, shape=[None, *value.shape[1:]])


def _check_room(checkpoint: Checkpoint) -> None:
    """Refuses a checkpoint whose tables would not fit in this host's memory."""
    manifest = checkpoint.manifest
    sizes = [manifest.row_count(i) * (4 * t.width + 16) for i, t in enumerate(manifest.tables)]
    if sum(sizes) > (limit := machine.memory_limit_bytes(stated_gb=None)):
        raise DenseDemoError(
            f"a SavedModel holds whole tables, which need {sum(sizes) / 2**30:,.1f} GB here, and this "
            f"host has {limit / 2**30:,.1f} GB. Pass --tables external, or use a larger host. "
            "DENSEDEMO_MEMORY_LIMIT_GB states another limit."
        )


@traced_once
def _find(
    keys: Tensor, first_key: Tensor | None, *held: Tensor, parts: int
) -> tuple[Tensor, Tensor]:
    """A growing table has no `first_key`."""
    matrices, overlay = held[:parts], held[parts:]
    if first_key is None:
        matrices, (rows, found) = matrices[:-1], _search(matrices[-1], keys)
    else:
        last_key = first_key + (tf.shape(matrices[0], tf.int64)[0] - 1)
        rows = tf.maximum(tf.minimum(keys, last_key), first_key) - first_key
        found = tf.equal(rows + first_key, keys)
    values = _decode(*(tf.gather(matrix, rows) for matrix in matrices))
    if not overlay:
        return values, found
    rows, has_changed = _search(overlay[-1], keys)
    *newer, is_alive = (tf.gather(matrix, rows) for matrix in overlay[:-1])
    values = tf.where(has_changed[:, tf.newaxis], _decode(*newer), values)
    return values, tf.where(has_changed, is_alive[:, 0] > 0, found)


def _decode(stored: Tensor, ranges: Tensor | None = None) -> Tensor:
    """Returns float32 rows from the matrices that `quantization.encode` gave."""
    values = tf.cast(stored, tf.float32)
    return values if ranges is None else ranges[:, :1] + ranges[:, 1:] * values


@traced_once
def _changed(first_key: Tensor | None, *held_then_changes: Tensor, parts: int) -> list[Tensor]:
    """Returns a table and its overlay after these changes."""
    table, rest = held_then_changes[:parts], held_then_changes[parts:]
    overlay, (*matrices, keys, gone) = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    rows = [*matrices, tf.ones([tf.size(keys), 1], tf.uint8)]
    no_rows = [tf.zeros([tf.size(gone), m.shape[1]], m.dtype) for m in rows]
    merged = _merged(gone[:0], *_merged(gone[:0], *overlay, *rows, keys), *no_rows, gone)

    def fold() -> list[Tensor]:
        *newer, is_alive, changed_keys = (tensor[:-1] for tensor in merged)
        alive = is_alive[:, 0] > 0
        if first_key is None:
            kept = (tf.boolean_mask(tensor, alive) for tensor in (*newer, changed_keys))
            folded = _merged(tf.boolean_mask(changed_keys, ~alive), *table, *kept)
        else:
            places = (changed_keys - first_key)[:, tf.newaxis]
            pairs = zip(table, newer, strict=True)
            folded = [tf.tensor_scatter_nd_update(old, places, new) for old, new in pairs]
        # A slice would keep the whole overlay alive.
        return [*folded, *(tf.gather(tensor, [tf.shape(tensor)[0] - 1]) for tensor in merged)]

    is_large = tf.size(merged[-1]) > tf.shape(table[0])[0] // _ROWS_FOR_EACH_IN_THE_OVERLAY
    return tf.cond(is_large, fold, lambda: [*table, *merged])


@traced_once
def _merged(gone: Tensor, *old_then_new: Tensor) -> list[Tensor]:
    """Returns sorted rows with the new ones put in, and without the keys that are `gone`.

    The old tensors come first and then the new rows', and each half ends in its keys.
    """
    half = len(old_then_new) // 2
    held, changes = old_then_new[:half], old_then_new[half:]
    keys = changes[-1]
    rows, found = _search(held[-1], tf.concat([keys, gone], 0))
    dropped = tf.math.unsorted_segment_sum(tf.cast(found, tf.int32), rows, tf.size(held[-1]))
    kept = tf.where(tf.equal(dropped, 0))[:, 0]
    kept_keys = tf.gather(held[-1], kept)
    of_kept = tf.range(tf.size(kept)) + tf.searchsorted(keys, kept_keys, "right")
    of_new = tf.range(tf.size(keys)) + tf.searchsorted(kept_keys, keys, "left")
    # One gather makes the only copy, and the new rows are then written over their stand-ins in it.
    sources = tf.dynamic_stitch([of_kept, of_new], [kept, tf.zeros_like(keys)])
    return [
        tf.tensor_scatter_nd_update(tf.gather(old, sources), of_new[:, tf.newaxis], new)
        for old, new in zip(held, changes, strict=True)
    ]


def _search(ascending: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a row for each key, and whether it is that key's own. The table's last row is a spare."""
    rows = tf.searchsorted(ascending, keys, out_type=tf.int64)
    is_stored = tf.equal(tf.gather(ascending, rows), keys)
    return rows, is_stored & (rows + 1 < tf.size(ascending, tf.int64))
