"""Cuts tables back to their capacity, inside the step and at the same keys on any worker count.

Keys are ordered by a rank of 96 bits. The workers find the lowest rank that stays one digit at a time,
by summing histograms of the keys that agree with it so far.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm.base import Communicator
from densedemo.embedding.table import Table
from densedemo.kernels.core_shard import DIGIT_BITS, DIGITS, CoreShard
from densedemo.runtime.devices import HOST

_PLACES_IN_A_HALF = 4  # A rank is two words, each with this many digits.
# Counts are summed in three parts, each of which float32 holds exactly for 8,192 workers.
_LIMB_SHIFTS = (0, 11, 22)
_SWEPT_FROM = 16  # Absent keys are freed once there is one for every 16 live ones.
_LOGGED = 4096


class CutLog:
    """A table's latest cuts, by which a delta says what was evicted. Create it eagerly."""

    def __init__(self) -> None:
        with tf.device(HOST):
            self._cuts = tf.Variable(tf.zeros([_LOGGED, 3], tf.int64), trainable=False)
            self._count = tf.Variable(0, dtype=tf.int64, trainable=False)

    def count(self) -> int:
        """Returns the number of cuts that were ever added."""
        return int(self._count)

    def add(self, clock: Tensor, rank: Tensor) -> None:
        self._cuts.scatter_nd_update([[self._count % _LOGGED]], [tf.concat([[clock], rank], 0)])
        self._count.assign_add(1)

    def since(self, count: int) -> list[list[int]] | None:
        """Returns the cuts after the first `count`, or None if they are too many to be still known."""
        numbers = [number % _LOGGED for number in range(count, self.count())]
        return self._cuts.numpy()[numbers].tolist() if len(numbers) <= _LOGGED else None


@dataclass(frozen=True)
class _KeyGroup:
    """This process's keys of one table that have rows, or those that wait for admission."""

    shards: Sequence[CoreShard]
    waiting: bool
    capacity: int
    clock: Tensor
    is_due: Tensor
    log: CutLog | None

    def histograms(self, wanted: Tensor, place: Tensor, rank: Tensor) -> Tensor:
        """Returns each shard's `CoreShard.histogram`, or zeros if they are not wanted."""
        return tf.cond(
            wanted,
            lambda: tf.stack([shard.histogram(place, rank, self.waiting) for shard in self.shards]),
            lambda: tf.zeros([len(self.shards), DIGITS + 2], tf.int64),
        )

    def cut(self, rank: Tensor, needs_sweep: Tensor) -> None:
        """Evicts the keys below a rank. If there are none, it frees absent keys only if `needs_sweep`."""

        def cut_shards() -> None:
            for shard in self.shards:
                shard.evict(rank, self.waiting)

        evicts = tf.reduce_any(rank > 0)
        tf.cond(evicts | needs_sweep, cut_shards, lambda: None)
        if self.log is not None:
            tf.cond(evicts, partial(self.log.add, self.clock, rank), lambda: None)


def maybe_evict(
    comm: Communicator,
    shards: Mapping[Table, Sequence[CoreShard]],
    logs: Mapping[Table, CutLog | None],
) -> None:
    """A collective that cuts back the tables whose turn it is. All tables share each all-reduce."""
    groups = []
    with comm.on_host():
        for table, local in shards.items():
            clock = local[0].clock()
            is_due = tf.equal(clock % table.cut_period, 0)
            groups.append(
                _KeyGroup(local, False, table.capacity or 2**62, clock, is_due, logs[table])
            )
            if table.admits:
                groups.append(_KeyGroup(local, True, table.waiting_capacity, clock, is_due, None))
        due = tf.stack([keys.is_due for keys in groups])
        tf.cond(tf.reduce_any(due), partial(_cut, comm, groups, due), lambda: None)


def _cut(comm: Communicator, groups: Sequence[_KeyGroup], due: Tensor) -> None:
    """Finds the lowest rank that stays in each group that is due, and evicts the keys below it."""
    capacities = tf.constant([keys.capacity for keys in groups], tf.int64)

    def find_digit(
        place: Tensor,
        active: Tensor,
        excess: Tensor,
        ranks: Tensor,
        needs_sweep: Tensor,
    ) -> tuple[Tensor, ...]:
        """Adds a digit to each rank. `excess` counts the keys that agree with it so far, and must go."""
        by_shard = [keys.histograms(active[i], place, ranks[i]) for i, keys in enumerate(groups)]
        local = tf.reduce_sum(by_shard, axis=1)
        live, absent = local[:, :DIGITS], local[:, DIGITS + 1]
        counts = _sum_over_processes(comm, live)
        is_first = tf.equal(place, 0)
        needs_sweep |= is_first & (_SWEPT_FROM * absent > tf.reduce_sum(live, 1))
        excess = tf.where(is_first, tf.maximum(tf.reduce_sum(counts, 1) - capacities, 0), excess)
        all_go = (tf.cumsum(counts, 1) <= excess[:, tf.newaxis]) & (excess[:, tf.newaxis] > 0)
        all_go = tf.cast(all_go, tf.int64)
        shift = DIGIT_BITS * (_PLACES_IN_A_HALF - 1 - place % _PLACES_IN_A_HALF)
        digits = tf.bitwise.left_shift(tf.reduce_sum(all_go, 1, keepdims=True), shift)
        ranks += digits * tf.one_hot(place // _PLACES_IN_A_HALF, 2, dtype=tf.int64)
        excess -= tf.reduce_sum(all_go * counts, 1)
        return place + 1, excess > 0, excess, ranks, needs_sweep

    zeros = partial(tf.zeros, dtype=tf.int64)
    start = zeros([]), due, zeros([len(groups)]), zeros([len(groups), 2]), tf.zeros_like(due)
    *_, ranks, needs_sweep = tf.while_loop(
        lambda _, active, *rest: tf.reduce_any(active), find_digit, start, parallel_iterations=1
    )
    for i, keys in enumerate(groups):
        keys.cut(ranks[i], needs_sweep[i])


def _sum_over_processes(comm: Communicator, counts: Tensor) -> Tensor:
    if comm.process_count == 1:
        return counts
    shifts = tf.constant(_LIMB_SHIFTS, tf.int64)
    limbs = tf.bitwise.right_shift(counts[..., tf.newaxis], shifts) % 2 ** _LIMB_SHIFTS[1]
    with tf.device(comm.devices.names[0]):
        sums = comm.all_reduce(tf.reshape(tf.cast(limbs, tf.float32), [-1]))
    return tf.reduce_sum(
        tf.bitwise.left_shift(tf.cast(tf.reshape(sums, limbs.shape), tf.int64), shifts), -1
    )
