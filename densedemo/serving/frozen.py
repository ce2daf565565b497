"""A checkpoint's tables, whole, in stock TensorFlow ops."""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from densedemo.checkpoint.format.deltas import are_among
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.embedding import checks
from densedemo.embedding.kernels.interface import ShardSpec
from densedemo.embedding.kernels.portable.shard import initial_values
from densedemo.embedding.placement.row_wise import RowWise
from densedemo.embedding.pooling import pool
from densedemo.embedding.request import Request
from densedemo.embedding.table import Initializer, Table
from densedemo.errors import DenseDemoError
from densedemo.runtime.host import machine
from densedemo.serving import quantization


def check_room(checkpoint: Checkpoint) -> None:
    manifest = checkpoint.manifest
    sizes = [manifest.row_count(i) * (4 * t.width + 16) for i, t in enumerate(manifest.tables)]
    if sum(sizes) > (limit := machine.memory_limit_bytes()):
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
        self,
        checkpoint: Checkpoint,
        table: Table,
        initializer: Initializer,
        quantize: str | None = None,
    ) -> None:
        scaled = initializer.given_to(table)
        self.table, self._spec = table, ShardSpec.of(scaled, RowWise(1), 0, initializer.stream, "")
        self._quantize, self.keys = quantize, np.zeros(0, np.int64)
        if not table.rows:
            pieces = [keys.copy() for keys, _ in self._pieces(checkpoint)]
            self.keys = np.sort(np.concatenate([self.keys, *pieces]))
        count = table.rows or len(self.keys) + 1
        self._matrices = [
            tf.Variable(
                tf.zeros([count, m.shape[1]], m.dtype), False, shape=[table.rows, m.shape[1]]
            )
            for m in quantization.encode(
                np.zeros((1, table.width), np.float32), quantize, table.name
            )
        ]
        for keys, matrices in self._pieces(checkpoint):
            for variable, values in zip(self._matrices, matrices, strict=True):
                tf.raw_ops.ResourceScatterUpdate(
                    resource=variable.handle, indices=self._rows_of(keys), updates=values
                )
        self.variables = list(self._matrices)
        if not table.rows:
            self.variables.append(tf.Variable(np.append(self.keys, 2**63 - 1), False, shape=[None]))

    def answer(self, request: Request, held: Sequence[tf.Tensor], strict: bool) -> tf.Tensor:
        """With `strict`, a key outside a fixed table is an error."""
        keys, table = request.keys, self.table
        if table.rows:
            rows = tf.clip_by_value(keys, table.first_key, table.fixed_keys[-1]) - table.first_key
            unseen = tf.where(tf.not_equal(rows + table.first_key, keys))
        else:
            rows, found = _search(held[-1], keys)
            unseen = tf.where(~found)
        unseen_keys, guards = tf.gather(keys, unseen[:, 0]), []
        if table.rows and strict:
            complaint = f"keys outside the fixed table {table.name}:"
            guards = [tf.debugging.Assert(tf.size(unseen_keys) == 0, [complaint, unseen_keys])]
        if request.misfit is not None:
            guards.append(tf.debugging.Assert(~request.misfit, [checks.weights_misfit(table)]))
        with tf.control_dependencies(guards):
            spec = self._spec
            fresh = initial_values(unseen_keys, table.width, spec.seed, spec.normal, spec.unit)
            stored = quantization.decode(*(tf.gather(m, rows) for m in held[: len(self._matrices)]))
            vectors = tf.tensor_scatter_nd_update(stored, unseen, fresh)
        return pool(vectors, request)

    def changes_since(self, older: Checkpoint) -> list[np.ndarray]:
        """The matrices of the rows that differ, their keys, and the keys that are gone. Keys ascend."""
        differs, gone = np.ones(self.table.rows or len(self.keys), bool), [np.zeros(0, np.int64)]
        for keys, matrices in self._pieces(older):
            stays = np.ones(len(keys), bool) if self.table.rows else are_among(keys, self.keys)
            rows = self._rows_of(keys[stays])
            pairs = zip(self._read(rows), matrices, strict=True)
            differs[rows] = np.any(
                [(now != then[stays]).any(axis=1) for now, then in pairs], axis=0
            )
            gone.append(keys[~stays])
        rows = np.flatnonzero(differs)
        keys = rows + self.table.first_key if self.table.rows else self.keys[rows]
        return [*self._read(rows), keys, np.sort(np.concatenate(gone))]

    def change_types(self) -> list[tf.DType]:
        return [*(variable.dtype for variable in self._matrices), tf.int64, tf.int64]

    def changed(self, held: Sequence[tf.Tensor], changes: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """New values for `variables`, from what `changes_since` gave."""
        *matrices, keys, gone = changes
        keys, gone = (tf.ensure_shape(each, [None]) for each in (keys, gone))
        if self.table.rows:
            rows = keys[:, tf.newaxis] - self.table.first_key
            return [
                tf.tensor_scatter_nd_update(old, rows, new)
                for old, new in zip(held, matrices, strict=True)
            ]
        rows, found = _search(held[-1], tf.concat([keys, gone], 0))
        dropped = tf.math.unsorted_segment_sum(tf.cast(found, tf.int32), rows, tf.size(held[-1]))
        kept = tf.where(tf.equal(dropped, 0))[:, 0]
        kept_keys = tf.gather(held[-1], kept)
        places = [
            tf.range(tf.size(kept)) + tf.searchsorted(keys, kept_keys, "right"),
            tf.range(tf.size(keys)) + tf.searchsorted(kept_keys, keys, "left"),
        ]
        pairs = zip(held, [*matrices, keys], strict=True)
        return [tf.dynamic_stitch(places, [tf.gather(old, kept), new]) for old, new in pairs]

    def _pieces(self, checkpoint: Checkpoint) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        number = [info.name for info in checkpoint.manifest.tables].index(self.table.name)
        for _, keys, (values, *_) in checkpoint.rows(only=[number]):
            yield keys, quantization.encode(values, self._quantize, self.table.name)

    def _rows_of(self, keys: np.ndarray) -> np.ndarray:
        return keys - self.table.first_key if self.table.rows else np.searchsorted(self.keys, keys)

    def _read(self, rows: np.ndarray) -> list[np.ndarray]:
        return [variable.sparse_read(rows).numpy() for variable in self._matrices]


def _search(ascending: tf.Tensor, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A row for each key, and whether it is the key's own. The last one is spare."""
    rows = tf.searchsorted(ascending, keys, out_type=tf.int64)
    return rows, tf.equal(tf.gather(ascending, rows), keys) & (
        rows + 1 < tf.size(ascending, tf.int64)
    )
