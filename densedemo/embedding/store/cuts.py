"""Cuts tables back to their capacity, inside the step and at the same keys on any worker count.

Keys are ordered by a rank of 96 bits. The workers find the lowest rank that stays one digit at a time,
by summing histograms of the keys that agree with it so far.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding.table import Table
from densedemo.kernels.core_shard import DIGIT_BITS, DIGITS, CoreShard

_PLACES_IN_A_HALF = 4  # a rank is two words
_LIMB_SHIFTS = [
    0,
    11,
    22,
]  # counts are summed in parts, each of which float32 holds for 8,192 workers
_SWEPT_FROM = 16  # absent keys are freed once they are one in so many
_LOGGED = 4096


class CutLog:
    """A table's latest cuts, by which a delta says what was evicted. Create it eagerly."""

    def __init__(self) -> None:
        with tf.device("/device:CPU:0"):
            self._cuts = tf.Variable(tf.zeros([_LOGGED, 3], tf.int64), trainable=False)
            self._count = tf.Variable(0, dtype=tf.int64, trainable=False)

    def __len__(self) -> int:
        return int(self._count)

    def add(self, clock: tf.Tensor, rank: tf.Tensor) -> None:
        self._cuts.scatter_nd_update([[self._count % _LOGGED]], [tf.concat([[clock], rank], 0)])
        self._count.assign_add(1)

    def since(self, count: int) -> list[list[int]] | None:
        """None if they are too many to be still known."""
        numbers = [number % _LOGGED for number in range(count, len(self))]
        return self._cuts.numpy()[numbers].tolist() if len(numbers) <= _LOGGED else None


@dataclass(frozen=True)
class _Keys:
    """A table's keys that have rows, or those that wait."""

    shards: Sequence[CoreShard]  # this process's
    waiting: bool
    capacity: int
    clock: tf.Tensor
    is_due: tf.Tensor
    log: CutLog | None

    def histograms(self, wanted: tf.Tensor, place: tf.Tensor, rank: tf.Tensor) -> tf.Tensor:
        return tf.cond(
            wanted,
            lambda: tf.stack([shard.histogram(place, rank, self.waiting) for shard in self.shards]),
            lambda: tf.zeros([len(self.shards), DIGITS + 2], tf.int64),
        )

    def cut(self, rank: tf.Tensor, is_littered: tf.Tensor) -> None:
        def cut_shards() -> None:
            for shard in self.shards:
                shard.evict(rank, self.waiting)

        evicts = tf.reduce_any(rank > 0)
        tf.cond(evicts | is_littered, cut_shards, lambda: None)
        if self.log is not None:
            tf.cond(evicts, partial(self.log.add, self.clock, rank), lambda: None)


def cut_if_due(
    comm: Communicator, shards: Mapping[Table, Sequence[CoreShard]], logs: Mapping[Table, CutLog]
) -> None:
    """A collective. All tables share each all-reduce."""
    groups = []
    with comm.on_host():
        for table, own in shards.items():
            clock = own[0].clock()
            is_due = tf.equal(clock % table.cut_period, 0)
            groups.append(
                _Keys(own, False, table.capacity or 2**62, clock, is_due, logs.get(table))
            )
            if table.admits:
                groups.append(_Keys(own, True, table.waiting_capacity, clock, is_due, None))
        due = tf.stack([keys.is_due for keys in groups])
        tf.cond(tf.reduce_any(due), partial(_cut, comm, groups, due), lambda: None)


def _cut(comm: Communicator, groups: Sequence[_Keys], due: tf.Tensor) -> None:
    capacities = tf.constant([keys.capacity for keys in groups], tf.int64)

    def find_digit(
        place: tf.Tensor,
        active: tf.Tensor,
        excess: tf.Tensor,
        ranks: tf.Tensor,
        littered: tf.Tensor,
    ) -> tuple[tf.Tensor, ...]:
        """`excess` counts the keys that must go among those that agree with the rank so far."""
        own = [keys.histograms(active[i], place, ranks[i]) for i, keys in enumerate(groups)]
        found, is_first = tf.reduce_sum(own, axis=1), tf.equal(place, 0)
        counts, absent = _sum_over_processes(comm, found[:, :DIGITS]), found[:, DIGITS + 1]
        littered |= is_first & (_SWEPT_FROM * absent > tf.reduce_sum(found[:, :DIGITS], 1))
        excess = tf.where(is_first, tf.maximum(tf.reduce_sum(counts, 1) - capacities, 0), excess)
        all_go = (tf.cumsum(counts, 1) <= excess[:, tf.newaxis]) & (excess[:, tf.newaxis] > 0)
        all_go = tf.cast(all_go, tf.int64)
        shift = DIGIT_BITS * (_PLACES_IN_A_HALF - 1 - place % _PLACES_IN_A_HALF)
        digits = tf.bitwise.left_shift(tf.reduce_sum(all_go, 1, keepdims=True), shift)
        ranks += digits * tf.one_hot(place // _PLACES_IN_A_HALF, 2, dtype=tf.int64)
        excess -= tf.reduce_sum(all_go * counts, 1)
        return place + 1, excess > 0, excess, ranks, littered

    zeros = partial(tf.zeros, dtype=tf.int64)
    start = zeros([]), due, zeros([len(groups)]), zeros([len(groups), 2]), tf.zeros_like(due)
    *_, ranks, littered = tf.while_loop(
        lambda _, active, *rest: tf.reduce_any(active), find_digit, start, parallel_iterations=1
    )
    for i, keys in enumerate(groups):
        keys.cut(ranks[i], littered[i])


def _sum_over_processes(comm: Communicator, counts: tf.Tensor) -> tf.Tensor:
    if comm.process_count == 1:
        return counts
    shifts = tf.constant(_LIMB_SHIFTS, tf.int64)
    limbs = tf.bitwise.right_shift(counts[..., tf.newaxis], shifts) % 2 ** _LIMB_SHIFTS[1]
    with tf.device(comm.devices.names[0]):
        sums = comm.all_reduce(tf.reshape(tf.cast(limbs, tf.float32), [-1]))
    return tf.reduce_sum(
        tf.bitwise.left_shift(tf.cast(tf.reshape(sums, limbs.shape), tf.int64), shifts), -1
    )
