"""Counts the keys that each owner is asked for, so that a badly balanced run can say so."""

from collections import defaultdict

import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding.lookup.exchange import ExchangedKeys
from densedemo.kernels import buffers
from densedemo.runtime.devices import HOST
from densedemo.runtime.scopes import outside_scopes


class LookupCounts:
    """Sums over training steps. The headers have the numbers on the host, so no GPU is waited for."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        # There is a vector for each lookup's table names and each local worker.
        self._totals: dict[tuple[tuple[str, ...], int], tf.Variable] = {}

    def add(self, keys: ExchangedKeys) -> None:
        def create() -> tf.Variable:
            return tf.Variable(tf.zeros([len(names)], tf.int64), trainable=False)

        names = tuple(table.name for table in keys.routing.tables)
        if (place := (names, self._comm.local_index())) not in self._totals:
            self._totals[place] = outside_scopes(create, HOST)
        with tf.device(HOST):
            counts = keys.received_counts
            asked = buffers.keys_in(counts) if keys.routing.pooled(keys.requests) else counts[:, 0]
            self._totals[place].assign_add(tf.reduce_sum(asked, axis=0), read_value=False)

    def take(self) -> dict[str, list[int]]:
        """Returns the counts since the last call, by table name and local worker."""
        taken: dict[str, list[int]] = defaultdict(lambda: [0] * len(self._comm.local_ranks))
        for (names, worker), totals in self._totals.items():
            with tf.device(HOST):
                for name, count in zip(names, totals.numpy().tolist(), strict=True):
                    taken[name][worker] += count
                totals.assign(tf.zeros_like(totals))
        return dict(taken)
