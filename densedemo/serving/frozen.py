"""A checkpoint's tables, whole and read-only, in stock TensorFlow ops."""

import numpy as np
import tensorflow as tf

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
    """Rows in the order of their keys. A key without a row reads its initial value, as in evaluation."""

    def __init__(self, checkpoint: Checkpoint, table: Table, initializer: Initializer) -> None:
        scaled = initializer.given_to(table)
        self._table, self._spec = table, ShardSpec.of(scaled, RowWise(1), 0, initializer.stream, "")
        number = [info.name for info in checkpoint.manifest.tables].index(table.name)
        if table.rows:
            self.variables, count = [], table.rows
        else:
            pieces = [keys.copy() for _, keys, _ in checkpoint.rows(only=[number])]
            ordered = np.sort(np.concatenate([np.zeros(0, np.int64), *pieces]))
            self._count, count = len(ordered), max(len(ordered), 1)
            self._keys = tf.Variable(
                ordered if len(ordered) else np.zeros(1, np.int64), trainable=False
            )
            self.variables = [self._keys]
        self._values = tf.Variable(tf.zeros([count, table.width]), trainable=False)
        self.variables.append(self._values)
        for _, keys, (values, *_) in checkpoint.rows(only=[number]):
            rows = keys - table.first_key if table.rows else np.searchsorted(ordered, keys)
            tf.raw_ops.ResourceScatterUpdate(
                resource=self._values.handle, indices=rows, updates=values
            )

    def answer(self, request: Request, strict: bool) -> tf.Tensor:
        """With `strict`, a key outside a fixed table is an error."""
        keys, table = request.keys, self._table
        if table.rows:
            rows = tf.clip_by_value(keys, table.first_key, table.fixed_keys[-1]) - table.first_key
            unseen = tf.where(tf.not_equal(rows + table.first_key, keys))
        else:
            last = max(self._count - 1, 0)
            rows = tf.minimum(tf.searchsorted(self._keys, keys, out_type=tf.int64), last)
            unseen = tf.where(tf.not_equal(tf.gather(self._keys, rows), keys) | (self._count == 0))
        unseen_keys, guards = tf.gather(keys, unseen[:, 0]), []
        if table.rows and strict:
            complaint = f"keys outside the fixed table {table.name}:"
            guards = [tf.debugging.Assert(tf.size(unseen_keys) == 0, [complaint, unseen_keys])]
        if request.misfit is not None:
            guards.append(tf.debugging.Assert(~request.misfit, [checks.weights_misfit(table)]))
        with tf.control_dependencies(guards):
            spec = self._spec
            fresh = initial_values(unseen_keys, table.width, spec.seed, spec.normal, spec.unit)
            vectors = tf.tensor_scatter_nd_update(tf.gather(self._values, rows), unseen, fresh)
        return pool(vectors, request)
