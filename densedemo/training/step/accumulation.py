"""Sums the gradients of several micro-batches, so that they make one step on all their samples."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.embedding.engine import Engine
from densedemo.embedding.lookup.protocol import KeyGradients, RowGradients
from densedemo.embedding.table import Table
from densedemo.runtime.scopes import outside_scopes
from densedemo.training.step.gradients import DenseGradients

ByTable = dict[Table, KeyGradients]


def summed_by_key(
    engine: Engine, arrived: Sequence[RowGradients], scale: Tensor | float, earlier: ByTable
) -> ByTable:
    """Returns one gradient for each key that the calling worker owns: `earlier` plus `scale` × `arrived`."""
    parts = {table: [part] for table, part in earlier.items()}
    for lookup in arrived:
        for table, part in engine.updater.by_key(lookup).items():
            parts.setdefault(table, []).append(KeyGradients(part.keys, part.values * scale))
    summed = {}
    for table, pieces in parts.items():
        keys, places = tf.unique(tf.concat([part.keys for part in pieces], 0), out_idx=tf.int64)
        values = tf.concat([part.values for part in pieces], 0)
        summed[table] = KeyGradients(
            keys, tf.math.unsorted_segment_sum(values, places, tf.size(keys))
        )
    return summed


class _WaitingRows:
    """One worker's gradients of one table. Create it eagerly."""

    def __init__(self, width: int, device: str) -> None:
        with tf.device(device):
            self._keys = tf.Variable(tf.zeros([0], tf.int64), False, shape=[None])
            self._values = tf.Variable(tf.zeros([0, width]), False, shape=[None, width])
            self._count = tf.Variable(0, False, dtype=tf.int64)

    def read(self) -> KeyGradients:
        return KeyGradients(self._keys[: self._count], self._values[: self._count])

    def write(self, gradients: KeyGradients) -> None:
        self._keys.assign(gradients.keys)
        self._values.assign(gradients.values)
        self._count.assign(tf.size(gradients.keys, tf.int64))

    def clear(self) -> None:
        """Resets the count alone.

        If it assigned empty tensors, Grappler would conclude that `write` gets only such.
        """
        self._count.assign(0)


class Accumulator:
    """Holds the gradients of summed losses. Those of rows wait at their owners. Create it eagerly."""

    def __init__(self, engine: Engine, steps: int, weights: Sequence[keras.Variable]) -> None:
        self._engine = engine
        self._steps = steps
        self.batches = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._samples = tf.Variable(0.0, trainable=False)
        self._dense = {id(w): tf.Variable(tf.zeros(w.shape, w.dtype), False) for w in weights}
        self._trained: dict[int, keras.Variable] = {}  # The weights that have had a gradient.
        self._rows: dict[Table, list[_WaitingRows]] = {}  # One for each local worker.

    def make_room_for(self, tables: Sequence[Table]) -> None:
        """Creates the variables in which these tables' gradients wait, if there are none yet."""

        def create() -> None:
            for table in new:
                self._rows[table] = [_WaitingRows(table.width, device) for device in devices]

        devices = self._engine.comm.devices.table_names
        if new := [table for table in tables if table not in self._rows]:
            outside_scopes(create)

    def rows_of(self, worker: int) -> ByTable:
        """Returns the gradients that wait at one of this process's workers."""
        return {table: waiting[worker].read() for table, waiting in self._rows.items()}

    def add(
        self, dense: DenseGradients, rows: Sequence[ByTable], samples: Tensor
    ) -> tuple[DenseGradients, Tensor, Tensor]:
        """Adds a micro-batch, whose `rows` must include `rows_of` already.

        Returns the dense sums, their number of samples, and whether an update is due.
        """
        # Early checkpoints have the gradients of means, and no count of samples.
        unknown = tf.equal(self._samples, 0)
        earlier = tf.where(unknown, tf.cast(self.batches, tf.float32) * samples, self._samples)
        for gradient, weight in dense:
            self._trained[id(weight)] = weight
            total = self._dense[id(weight)]
            total.assign(total * tf.cast(tf.where(unknown, samples, 1.0), total.dtype) + gradient)
        for worker, by_table in enumerate(rows):
            for table, part in by_table.items():
                self._rows[table][worker].write(part)
        sums = [(self._dense[key].read_value(), weight) for key, weight in self._trained.items()]
        is_due = self.batches.assign_add(1) >= self._steps
        return sums, tf.identity(self._samples.assign(earlier + samples)), is_due

    def reset(self) -> None:
        """Forgets all micro-batches, after an update."""
        for variable in (self.batches, self._samples, *self._dense.values()):
            variable.assign(tf.zeros_like(variable))
        for waiting in self._rows.values():
            for rows in waiting:
                rows.clear()

    def state_variables(self) -> dict[str, tf.Variable]:
        """Returns all but the rows' variables, under their names in a checkpoint."""
        sums = {f"accumulation/{i}": total for i, total in enumerate(self._dense.values())}
        return {"accumulation/batches": self.batches, "accumulation/samples": self._samples, **sums}

    def read_rows(self) -> dict[str, Array]:
        """Returns the waiting gradients of all rows in the first process. It is a collective."""
        arrays = {}
        for table, waiting in self._rows.items():
            for name in ("keys", "values"):
                held = [getattr(rows.read(), name) for rows in waiting]
                own = np.concatenate(
                    [
                        a if self._engine.catalog.is_primary(table, i) else a[:0]
                        for i, a in enumerate(held)
                    ]
                )
                parts = self._engine.comm.gather_arrays(own, to=0)
                arrays[f"{name}/{table.name}"] = np.concatenate([own[:0], *parts])
        return arrays

    def write_rows(self, arrays: Mapping[str, Array]) -> None:
        """Restores what `read_rows` gave, on any number of workers. Every process takes all of it."""
        for table in self._rows:
            keys = arrays.get(f"keys/{table.name}", np.zeros(0, np.int64))
            values = arrays.get(f"values/{table.name}", np.zeros((0, table.width), np.float32))
            for worker, owner in enumerate(self._engine.catalog.local_owners):
                is_held = self._engine.placements[table].holds(keys, owner)
                self._rows[table][worker].write(KeyGradients(keys[is_held], values[is_held]))
