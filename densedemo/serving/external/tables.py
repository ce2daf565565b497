"""Writes external tables and their updates, a piece of the checkpoint at a time, and traces their lookups."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.embedding.table import Table
from densedemo.files import scratch_folder
from densedemo.serving import quantization
from densedemo.serving.external import library
from densedemo.serving.external.levels import GONE, FilePlan, Level
from densedemo.serving.external.snapshots import Snapshot
from densedemo.serving.manifest import ROWS, TableLayout
from densedemo.serving.tables import Changes

_SLOTS_AT_ONCE = 1 << 20


class ExternalTables:
    """The `Tables` in a file. The SavedModel holds only the number of a snapshot, from the server."""

    def __init__(
        self, checkpoint: Checkpoint, tables: Sequence[Table], quantize: str | None
    ) -> None:
        self._checkpoint, self._tables, self._quantize = checkpoint, tables, quantize
        self._numbers = {table.name: number for number, table in enumerate(tables)}
        self._ops = library.ops()
        self.variables = [tf.Variable([0], False, dtype=tf.int64, shape=[None])]
        self.update_inputs = {"snapshot": tf.TensorSpec([1], tf.int64, "snapshot")}

    def write(self, path: Path) -> list[TableLayout]:
        """Writes all rows, which this process can then look up until it calls `detach`."""
        self._levels, layouts = self._write(self._checkpoint, path)
        self._snapshot = Snapshot.of(self._levels)
        self.variables[0].assign([self._snapshot.number])
        return layouts

    def detach(self) -> None:
        self.variables[0].assign([0])

    def attach_signature(self) -> tf.types.experimental.ConcreteFunction:
        """Returns the signature through which the server gives a loaded model its first snapshot."""

        def attach(snapshot: Tensor) -> dict[str, Tensor]:
            return {"snapshot": tf.identity(self.variables[0].assign(snapshot))}

        return tf.function(attach, autograph=False).get_concrete_function(**self.update_inputs)

    def find(self, table: Table, keys: Tensor, held: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        form = self._numbers[table.name], library.TYPES.index(self._quantize), table.width
        rows, found = self._ops.dense_demo_external_rows(held[0], tf.constant(form, tf.int64), keys)
        rows.set_shape([None, table.width])
        found.set_shape([None])
        return rows, found

    def some_keys(self, table: Table) -> Array:
        return self._levels[self._numbers[table.name]].entries(slice(_SLOTS_AT_ONCE))[0]

    def changes_since(self, older: Checkpoint, folder: Path) -> Changes:
        """The older rows wait on the disk. Memory holds a bit for each row, and the keys that went."""
        with scratch_folder(folder.parent) as scratch:
            before, _ = self._write(older, scratch / "older")
            stays = [
                np.memmap(scratch / str(i), bool, "w+", shape=1 + len(_rows_of(level)))
                for i, level in enumerate(before)
            ]
            counts, differences = np.zeros(len(before), np.int64), []
            for number, keys, rows in self._encoded(self._checkpoint):
                places = before[number].places_of(keys)
                stays[number][places] = True
                differs, is_known = places == 0, places > 0
                then = _rows_of(before[number])[places[is_known] - 1]
                differs[is_known] = (then != rows[is_known]).any(axis=1)
                counts[number] += differs.sum()
                differences.append(np.packbits(differs))
            gone = [
                np.concatenate(list(_gone_keys(*pair))) for pair in zip(before, stays, strict=True)
            ]
        plan = FilePlan()
        for table, count, keys in zip(self._tables, counts.tolist(), gone, strict=True):
            plan.add(count, self._row_bytes(table), len(keys))
        writers = list(map(_Writer, plan.create(folder / ROWS)))
        pieces = zip(self._encoded(self._checkpoint), differences, strict=True)
        for (number, keys, rows), bits in pieces:
            differs = np.unpackbits(bits, count=len(keys)).view(bool)
            writers[number].append(keys[differs], rows[differs])
        for writer, keys in zip(writers, gone, strict=True):
            writer.level.insert(keys, np.full(len(keys), GONE))
        return Changes(int(counts.sum()), sum(map(len, gone)), {}, plan.layouts)

    def change_specs(self) -> dict[str, list[tf.TensorSpec]]:
        return {}

    def changed(
        self,
        held: Sequence[Tensor],
        arrays: Mapping[str, Sequence[Tensor]],
        inputs: Mapping[str, Tensor],
    ) -> list[Tensor]:
        return [inputs["snapshot"]]

    def _write(self, checkpoint: Checkpoint, path: Path) -> tuple[list[Level], list[TableLayout]]:
        manifest, plan = checkpoint.manifest, FilePlan()
        counts = {info.name: manifest.row_count(i) for i, info in enumerate(manifest.tables)}
        for table in self._tables:
            first_key = table.first_key if table.rows else None
            plan.add(table.rows or counts[table.name], self._row_bytes(table), first_key=first_key)
        writers = list(map(_Writer, plan.create(path)))
        for number, keys, rows in self._encoded(checkpoint):
            if (table := self._tables[number]).rows:
                _rows_of(writers[number].level)[keys - table.first_key] = rows
            else:
                writers[number].append(keys, rows)
        return [writer.level for writer in writers], plan.layouts

    def _encoded(self, checkpoint: Checkpoint) -> Iterator[tuple[int, Array, Array]]:
        """Yields for each piece the number of its table here, its keys, and its rows as bytes."""
        for number, keys, (values, *_) in checkpoint.rows():
            name = checkpoint.manifest.tables[number].name
            yield self._numbers[name], keys, self._as_bytes(values, name)

    def _as_bytes(self, values: Array, name: str) -> Array:
        matrices = quantization.encode(values, self._quantize, name)
        return np.hstack([np.ascontiguousarray(matrix).view(np.uint8) for matrix in matrices])

    def _row_bytes(self, table: Table) -> int:
        return self._as_bytes(np.zeros((1, table.width), np.float32), table.name).shape[1]


class _Writer:
    """Fills a level that has an index, with rows in the order in which they come."""

    def __init__(self, level: Level) -> None:
        self.level, self._count = level, 0

    def append(self, keys: Array, rows: Array) -> None:
        first, self._count = self._count, self._count + len(keys)
        _rows_of(self.level)[first : self._count] = rows
        self.level.insert(keys, np.arange(first, self._count) + 1)


def _rows_of(level: Level) -> Array:
    assert level.rows is not None
    return level.rows


def _gone_keys(level: Level, stays: Array) -> Iterator[Array]:
    """Yields the keys whose places do not stay."""
    for first in range(0, len(level.slots) + 1, _SLOTS_AT_ONCE):
        keys, places = level.entries(slice(first, first + _SLOTS_AT_ONCE))
        yield keys[~stays[places]]
