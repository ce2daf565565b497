"""Samples the keys of a growing table, whoever holds them and in whatever order they came.

A hash puts every key on a ring of 2^64 places. A sample is the keys that follow a random point. Each owner
finds its own by a binary search, and the nearest of all owners' are the same on any worker count.
"""

from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.embedding.store.sharded import ShardedStore
from densedemo.embedding.table import Table
from densedemo.hashing import mix, unmix
from densedemo.kernels.shard import Shard

SAMPLED_KEYS = 8192  # A sample has so many, or all keys of a smaller table.


class KeyRing:
    """The places of one shard's keys, at 8 bytes each. It holds for as long as the shard only gains rows."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._runs: list[Array] = []  # Each is sorted, and over twice as long as the next.

    def keys_after(self, point: int) -> Array:
        """Returns this shard's sample."""
        self._add_new_rows()
        start, found = np.int64(point).view(np.uint64), [np.zeros(0, np.uint64)]
        for run in self._runs:
            places = np.searchsorted(run, start) + np.arange(min(len(run), SAMPLED_KEYS))
            found.append(run.take(places, mode="wrap"))
        return nearest(unmix(np.concatenate(found)).view(np.int64), point)

    def _add_new_rows(self) -> None:
        run = mix(self._shard.keys_from(sum(map(len, self._runs))).view(np.uint64))
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            run = np.append(self._runs.pop(), run)
        if len(run):
            self._runs.append(np.sort(run))


def nearest(keys: Array, point: int) -> Array:
    """Returns the sample of these keys, in the order of the ring."""
    start = np.int64(point).view(np.uint64)
    distances = np.sort(mix(keys.view(np.uint64)) - start)[:SAMPLED_KEYS]
    return unmix(distances + start).view(np.int64)


class ShardedKeySampler:
    """Samples a sharded store from inside a step, before that step has created any row."""

    def __init__(self, store: ShardedStore) -> None:
        self._store = store
        # By table: its count of edits, and then a ring for each of this process's owners.
        self._rings: WeakKeyDictionary[Table, tuple[int, list[KeyRing]]] = WeakKeyDictionary()

    def __call__(self, table: Table, point: Tensor) -> Tensor:
        """A collective that gives every worker the sample that starts at this int64."""
        comm = self._store.catalog.comm
        self._store.allocate([table])
        local_index = comm.local_index()

        def own_sample(start: Array) -> Array:
            keys = self._rings_of(table)[local_index].keys_after(int(start))
            return np.concatenate([[len(keys)], keys, np.zeros(SAMPLED_KEYS - len(keys), np.int64)])

        def joined(samples: Array, start: Array) -> Array:
            return nearest(np.concatenate([row[1 : 1 + row[0]] for row in samples]), int(start))

        with comm.on_host():
            own = tf.ensure_shape(
                tf.numpy_function(own_sample, [point], tf.int64), 1 + SAMPLED_KEYS
            )
            keys = tf.numpy_function(joined, [comm.all_gather(own), point], tf.int64)
        return tf.ensure_shape(keys, [None])

    def _rings_of(self, table: Table) -> list[KeyRing]:
        edits = self._store.record(table).edits
        if self._rings.get(table, [None])[0] != edits:
            self._rings[table] = edits, list(map(KeyRing, self._store.shards(table)))
        return self._rings[table][1]
