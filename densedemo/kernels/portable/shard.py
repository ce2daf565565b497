"""A shard in TensorFlow variables. Only a growing table's key index stays on the host."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.hashing import GOLDEN, MIX_1, MIX_2, signed
from densedemo.kernels.interface import UpdateSums
from densedemo.kernels.rules import RowStep
from densedemo.kernels.shard import Refusal, Shard, ShardRows, ShardSnapshot, ShardSpec
from densedemo.runtime.devices import HOST

_FIRST_CAPACITY = 64
_PIECE_FLOATS = 1 << 20


def mix(x: Tensor) -> Tensor:
    """Computes `hashing.mix` in stock ops. Int64 arithmetic wraps just as uint64 does."""
    for shift, factor in ((30, MIX_1), (27, MIX_2), (31, None)):
        shifted = tf.bitwise.right_shift(x, shift)
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.bitwise_and(shifted, 2 ** (64 - shift) - 1))
        x = x * signed(factor) if factor else x
    return x


def initial_values(keys: Tensor, width: int, seed: Tensor, normal: bool, unit: Tensor) -> Tensor:
    """Computes `hashing.initial_values` in stock ops."""
    seeds = mix(keys * signed(GOLDEN) + seed)
    columns = [signed(GOLDEN * (j + 1) % 2**64) for j in range(width)]
    bits = mix(seeds[:, tf.newaxis] + tf.constant(columns, tf.int64))
    if not normal:
        return tf.cast(tf.bitwise.right_shift(bits, 40), tf.float32) * unit
    quarters = (tf.bitwise.right_shift(bits, i) for i in range(0, 64, 16))
    bell = tf.add_n([tf.bitwise.bitwise_and(q, 0xFFFF) for q in quarters]) - 2 * 0xFFFF
    return tf.cast(bell, tf.float32) * unit


class _Copy(ShardSnapshot):
    """A snapshot that copies every row at the start, since stock ops cannot copy on write."""

    def __init__(self, pieces: Iterable[ShardRows]) -> None:
        self._pieces = deque(pieces)

    def pieces(self, only_copies: bool = False) -> Iterator[ShardRows]:
        while self._pieces:
            yield self._pieces.popleft()

    def close(self) -> None:
        self._pieces.clear()


class PortableShard(Shard):
    """`erase`, `rows_of`, `gather`, `insert_missing` and `step` may be traced into a step."""

    def __init__(self, spec: ShardSpec) -> None:
        super().__init__(spec)
        self._grows = spec.grows
        self._state: list[tf.Variable] = []
        self._state_fill = 0.0
        # One spare row at least: a key with no row reads row 0, and the result is thrown away.
        capacity = _FIRST_CAPACITY if self._grows else max(len(spec.fixed_rows), 1)
        self._values = self._matrix(capacity, spec.width, 0.0)
        with tf.device(spec.device):
            # Variables, so that steps which are traced already follow `reseed`.
            self._seed = tf.Variable(np.int64(spec.table.signed_seed), trainable=False)
            self._unit = tf.Variable(np.float32(spec.table.unit), trainable=False)
            # It has the rows that were stepped, and half the squares of their gradients.
            self._update_sums = tf.Variable(np.zeros(2), trainable=False)
            if self._grows:
                self._count = tf.Variable(tf.constant(0, tf.int64), trainable=False)
                self._keys = self._matrix(capacity, 1, np.int64(0))
        if self._grows:
            with tf.device(HOST):
                self._index = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
        self.clear()

    def clear(self) -> None:
        spec, count = self.spec, self.row_count()
        step = max(1, _PIECE_FLOATS // spec.width)
        with tf.device(spec.device):
            for start in range(0, count, step):
                rows = tf.range(start, min(start + step, count), dtype=tf.int64)
                if self._grows:
                    with tf.device(HOST):
                        self._index.remove(tf.gather(self._keys, rows)[:, 0])
                else:
                    _put(self._values, rows, self._initial_values(self._fixed_keys(rows)))
                for matrix in self._state:
                    _put(matrix, rows, tf.fill([len(rows), matrix.shape[1]], self._state_fill))
            self._update_sums.assign(np.zeros(2))
            if self._grows:
                self._count.assign(0)

    def reset_state(self, widths: list[int], fill: float) -> None:
        self._state = []  # freed before the new one is allocated
        self._state = [self._matrix(int(self._capacity()), width, fill) for width in widths]
        self._state_fill = fill
        self.widths = [self.spec.width, *widths]

    def reseed(self, spec: ShardSpec) -> None:
        self._seed.assign(np.int64(spec.table.signed_seed))
        self._unit.assign(np.float32(spec.table.unit))
        self.spec = spec

    def row_count(self) -> int:
        return int(self._count) if self._grows else len(self.spec.fixed_rows)

    def find(self, keys: Array) -> tuple[Array, ShardRows]:
        with tf.device(self.spec.device):
            rows = self.rows_of(tf.constant(keys, tf.int64)).numpy()
        found = (rows >= 0) & self.spec.placement.holds(keys, self.spec.owner)
        return found, ShardRows(keys[found], self._read(rows[found], [self._values, *self._state]))

    def insert(self, rows: ShardRows) -> Refusal | None:
        with tf.device(self.spec.device):
            keys = tf.constant(rows.keys, tf.int64)
            numbers, full = self.insert_missing(keys, self.rows_of(keys))
            if full:
                return Refusal.TABLE_FULL
            for matrix, values in zip((self._values, *self._state), rows.matrices, strict=False):
                _put(matrix, numbers, tf.constant(values, tf.float32))
        return None

    def scan(self, piece_rows: int, state: bool = True) -> Iterator[ShardRows]:
        stored = self.row_count()
        matrices = [self._values, *self._state] if state else [self._values]
        for start in range(0, stored, piece_rows):
            rows = np.arange(start, min(start + piece_rows, stored))
            keys = (
                self._read(rows, [self._keys])[0][:, 0] if self._grows else self._fixed_keys(rows)
            )
            yield ShardRows(keys, self._read(rows, matrices))

    def keys_from(self, start: int) -> Array:
        return self._read(np.arange(start, self.row_count()), [self._keys])[0][:, 0]

    def snapshot(self, piece_rows: int) -> ShardSnapshot:
        return _Copy(self.scan(piece_rows))

    def erase(self, keys: Tensor) -> None:
        # The last rows that stay move into the gaps.
        keys = tf.unique(tf.cast(keys, tf.int64), out_idx=tf.int64).y
        rows, count = self.rows_of(keys), self._count.read_value()
        end = count - tf.math.count_nonzero(rows >= 0)
        gaps = tf.gather(rows, tf.where((rows >= 0) & (rows < end))[:, 0])
        freed = tf.range(end, count)
        with tf.device(HOST):
            self._index.remove(keys)
        moving = tf.where(self.rows_of(tf.gather(self._keys, freed)[:, 0]) >= 0)[:, 0] + end
        for matrix in (self._values, self._keys, *self._state):
            _put(matrix, gaps, tf.gather(matrix, moving))
        for matrix in self._state:
            _put(matrix, freed, tf.fill([count - end, matrix.shape[1]], self._state_fill))
        moved_keys = tf.gather(self._keys, gaps)[:, 0]
        with tf.device(HOST):
            self._index.insert(moved_keys, gaps)
        self._count.assign(end)

    def rows_of(self, keys: Tensor) -> Tensor:
        """Returns the row of each key that this worker owns, or -1."""
        if self._grows:
            with tf.device(HOST):
                return self._index.lookup(keys)
        own = self.spec.fixed_rows
        # A key outside the table must get no row, because a GPU's gather checks nothing.
        inside = (keys >= own.start) & (keys < own.start + len(own) * own.step)
        return tf.where(inside, (keys - own.start) // own.step, tf.constant(-1, tf.int64))

    def gather(self, keys: Tensor, rows: Tensor) -> Tensor:
        """Returns the keys' vectors, which for keys without a row are their initial values."""
        vectors = tf.gather(self._values, tf.maximum(rows, 0))
        if not self._grows:
            return vectors  # a key outside the table is an error, found by its bounds
        unseen = tf.where(rows < 0)
        fresh = self._initial_values(tf.gather(keys, unseen[:, 0]))
        return tf.tensor_scatter_nd_update(vectors, unseen, fresh)

    def insert_missing(self, keys: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Creates the missing rows of distinct keys. Returns all rows, and 1.0 if there was no room."""
        if not self._grows:
            return rows, tf.constant(0.0)
        # Another lookup of this step may have created some of them by now.
        missing = tf.where(rows < 0)
        rows = tf.tensor_scatter_nd_update(
            rows, missing, self.rows_of(tf.gather(keys, missing[:, 0]))
        )
        missing, count = tf.where(rows < 0), self._count.read_value()
        full = count + tf.shape(missing, tf.int64)[0] > self.spec.max_rows
        end = tf.where(full, count, count + tf.shape(missing, tf.int64)[0])
        missing = missing[: end - count]
        new_keys, new_rows = tf.gather(keys, missing[:, 0]), tf.range(count, end)
        tf.cond(end > self._capacity(), lambda: self._grow(end), lambda: None)
        _put(self._values, new_rows, self._initial_values(new_keys))
        _put(self._keys, new_rows, new_keys[:, tf.newaxis])
        with tf.device(HOST):
            self._index.insert(new_keys, new_rows)
        self._count.assign(end)
        return tf.tensor_scatter_nd_update(rows, missing, new_rows), tf.cast(full, tf.float32)

    def step(self, rows: Tensor, gradients: Tensor, step: RowStep) -> None:
        """Steps distinct rows, which all exist."""
        sums = [tf.cast(tf.size(rows, tf.int64), tf.float32), tf.nn.l2_loss(gradients)]
        self._update_sums.assign_add(tf.cast(sums, tf.float64), read_value=False)
        if step.rule.steps_every_row:
            return self._step_every_row(rows, gradients, step)
        matrices = [self._values, *self._state]
        values, *state = (tf.gather(matrix, rows) for matrix in matrices)
        values, state = step.rule.apply(tf.math, values, gradients, state, step)
        for matrix, new in zip(matrices, [values, *state], strict=True):
            _put(matrix, rows, new)
        return None

    def take_update_sums(self) -> UpdateSums:
        rows, half_squares = self._update_sums.numpy().tolist()
        self._update_sums.assign(np.zeros(2), read_value=False)
        return UpdateSums(int(rows), 2 * half_squares)

    def _step_every_row(self, rows: Tensor, gradients: Tensor, step: RowStep) -> None:
        shape = tf.stack([self._capacity(), self.spec.width])
        rule, dense = step.rule, tf.scatter_nd(rows[:, tf.newaxis], gradients, shape)
        if rule.l2:  # a growing table's spare rows must keep their fresh state
            used = tf.range(shape[0]) < (self._count if self._grows else shape[0])
            dense += 2 * rule.l2 * self._values * tf.cast(used, tf.float32)[:, tf.newaxis]
        if rule.weight_decay:
            self._values.assign_sub(step.decay * self._values)
        # Powers of 0 turn off the op's own bias correction, which `rate` has already.
        tf.raw_ops.ResourceApplyAdam(
            var=self._values.handle,
            m=self._state[0].handle,
            v=self._state[1].handle,
            beta1_power=0.0,
            beta2_power=0.0,
            lr=step.rate,
            beta1=rule.beta_1,
            beta2=rule.beta_2,
            epsilon=rule.epsilon,
            grad=dense,
        )

    def _read(self, rows: Array, matrices: list[tf.Variable]) -> list[Array]:
        with tf.device(self.spec.device):
            return [tf.gather(matrix, rows).numpy() for matrix in matrices]

    def _fixed_keys(self, rows: Tensor) -> Tensor:
        starts = self.spec.fixed_rows
        return self.spec.placement.keys_from(starts.start + rows * starts.step, self.spec.owner)

    def _initial_values(self, keys: Tensor) -> Tensor:
        return initial_values(keys, self.spec.width, self._seed, self.spec.table.normal, self._unit)

    def _capacity(self) -> Tensor:
        return tf.raw_ops.VariableShape(input=self._values.handle, out_type=tf.int64)[0]

    def _grow(self, needed: Tensor) -> None:
        capacity = self._capacity()
        extra = tf.minimum(tf.maximum(needed, capacity * 3 // 2), self.spec.max_rows) - capacity
        fills = [(self._values, 0), (self._keys, 0), *((m, self._state_fill) for m in self._state)]
        for matrix, fill in fills:
            more = tf.fill([extra, matrix.shape[1]], tf.constant(fill, matrix.dtype))
            matrix.assign(tf.concat([matrix, more], axis=0))

    def _matrix(self, rows: int, width: int, fill: float | np.int64) -> tf.Variable:
        shape = tf.TensorShape([None if self._grows else rows, width])
        with tf.device(self.spec.device):
            return tf.Variable(tf.fill([rows, width], fill), trainable=False, shape=shape)


def _put(matrix: tf.Variable, rows: Tensor, values: Tensor) -> None:
    # The raw op, because `scatter_update` also reads the whole matrix back.
    tf.raw_ops.ResourceScatterUpdate(resource=matrix.handle, indices=rows, updates=values)
