"""How a server applies the gradients that workers push.

It first inserts rows for a batch's new keys, which a full table refuses, and then commits the batch. A batch
that `needs_commit` waits between the two, until the chief has heard that every server has room for it.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Nest, Tensor
from densedemo.embedding import checks
from densedemo.kernels.core_shard import CoreShard
from densedemo.kernels.interface import Kernels, LookupGradients, ReceivedKeys, RowNumbers
from densedemo.kernels.rules import RowStep, rule_named
from densedemo.kernels.shard import Refusal, Shard
from densedemo.ps.messages import (
    DenseSlice,
    Gradients,
    PushReply,
    RoundStart,
    ServerKeys,
    ServerSums,
)
from densedemo.training.step.dense import slots_of

_Layout: TypeAlias = tuple[tuple[int, ...], ...]  # The numbers of each lookup's tables.
_GROWTH_DECAY = 0.9  # A burst of new keys counts less by this factor with each later batch.


@dataclass(frozen=True)
class _PendingBatch:
    """A whole batch whose keys have rows, and which is not yet applied. The lists go by lookup."""

    parts: Sequence[Gradients]
    layout: _Layout
    keys_and_counts: list[tuple[Tensor, Tensor]]
    rows_before: list[RowNumbers]
    rows: list[RowNumbers]


class GrowthForecast:
    """Estimates from their recent growth how many more batches some shards have room for."""

    def __init__(self, shards: Iterable[CoreShard]) -> None:
        self.batches_until_full = math.inf
        self._rows = {shard: shard.row_count() for shard in shards}
        self._growth = dict.fromkeys(self._rows, 0.0)

    def note_batch(self) -> None:
        batches = math.inf
        for shard, before in self._rows.items():
            rows = self._rows[shard] = shard.row_count()
            growth = self._growth[shard] = max(rows - before, _GROWTH_DECAY * self._growth[shard])
            if growth >= 0.1:
                batches = min(batches, (shard.spec.max_rows - rows) / growth)
        self.batches_until_full = batches


class BatchUpdater:
    """Applies each batch once, however often its gradients come. It owns the slice of dense weights."""

    def __init__(self, start: RoundStart, kernels: Kernels, shards: dict[int, CoreShard]) -> None:
        self._kernels = kernels
        self._shards = shards
        self._weights = keras.Variable(start.dense.weights, name="weights")
        self._optimizer = keras.optimizers.deserialize(start.optimizer)
        self._optimizer.build([self._weights])
        self._slots = {kind: slot for kind, (slot,) in slots_of(self._optimizer).items()}
        self._rules = {n: rule_named(name, *fields) for n, (name, fields) in start.rules.items()}
        self._setup = _setup_of(start)
        self._graphs: dict[tuple[str, _Layout], Callable[..., Nest]] = {}
        self._batches_summed = 0
        self._dense_squares = 0.0
        self.begin_round(start)

    def can_continue_with(self, start: RoundStart) -> bool:
        """Returns whether this updater's variables and traced graphs also serve that round."""
        return _setup_of(start) == self._setup

    def begin_round(self, start: RoundStart) -> None:
        self._round = start.number
        self._version = start.dense.version
        self._statistics = start.dense.statistics
        self._weights.assign(start.dense.weights)
        self._optimizer.iterations.assign(start.iterations)
        for kind, slot in self._slots.items():
            slot.assign(start.dense.state[kind])
        self._applied_below = self._version  # All batches below this number are applied.
        self._applied_above: set[int] = set()
        # Those of batches that are not yet whole.
        self._parts: dict[int, dict[int, Gradients]] = {}
        self._pending: _PendingBatch | None = None
        self._refusal: str | None = None  # After one, this round applies no more batches.
        trained = [self._shards[number] for number in self._rules] if start.forecasts_room else []
        self._forecast = GrowthForecast(s for s in trained if s.spec.table.max_rows_per_worker)

    def dense_slice(self, with_state: bool = False) -> DenseSlice:
        state = {kind: slot.numpy() for kind, slot in self._slots.items() if with_state}
        return DenseSlice(self._weights.numpy(), self._statistics, self._version, state)

    def push(self, gradients: Gradients) -> PushReply:
        """Takes a part of a batch. It ignores those of earlier rounds, and of batches that it has applied."""
        staleness, refusal = None, None
        is_applied = gradients.batch < self._applied_below or gradients.batch in self._applied_above
        if gradients.round == self._round and not is_applied:
            if not (self._refusal or self._pending):
                staleness = self._add_part(gradients)
            refusal = self._refusal
        return PushReply(self.dense_slice(), staleness, refusal, self._forecast.batches_until_full)

    def commit(self) -> None:
        """Applies the pending batch."""
        batch, self._pending = self._pending, None
        assert batch
        parts, first = batch.parts, batch.parts[0]
        # The version comes first, so that the chief can tell if the update stops halfway.
        self._version += 1
        rates = [first.rates.dense, *(first.rates.tables[number] for number in self._rules)]
        factors = tf.constant(np.array([1 / first.samples, *rates], np.float32))
        dense = tf.constant(sum((part.dense for part in parts[1:]), first.dense))
        gradients = _joined(parts, lambda keys: keys.gradients)
        inputs = batch.keys_and_counts, batch.rows, factors, dense, gradients
        self._dense_squares += float(self._run(self._update_graph, batch.layout, *inputs))
        self._batches_summed += 1
        # Stale changes must not add up: two that each take a variance towards 0 would make it negative.
        change = sum(part.statistics[1] for part in parts) / np.float32(first.samples)
        self._statistics = first.statistics[0] + change
        self._applied_above.add(first.batch)
        while self._applied_below in self._applied_above:
            self._applied_above.remove(self._applied_below)
            self._applied_below += 1

    def take_sums(self) -> ServerSums:
        """Returns the sums since the last call."""
        shards = [self._shards[number] for number in self._rules]
        by_table = zip(
            self._rules, self._kernels.take_update_sums(shards) if shards else [], strict=True
        )
        sums = ServerSums(self._batches_summed, self._dense_squares, dict(by_table))
        self._batches_summed, self._dense_squares = 0, 0.0
        return sums

    def roll_back(self) -> None:
        """Drops the pending batch, if there is one, and the rows that were inserted for it."""
        if batch := self._pending:
            lookups = self._lookups(batch.layout, batch.keys_and_counts)
            for lookup, rows in zip(lookups, batch.rows_before, strict=True):
                self._kernels.undo_insert(lookup, rows)
        self._pending = None

    def _add_part(self, gradients: Gradients) -> int | None:
        """Returns the batch's staleness, if this part completes the batch and its rows fit."""
        parts = self._parts.setdefault(gradients.batch, {})
        parts[gradients.part] = gradients
        if len(parts) < gradients.parts:
            return None
        del self._parts[gradients.batch]
        staleness = self._version - gradients.version
        self._insert_rows([parts[number] for number in sorted(parts)])
        if self._refusal:
            self.roll_back()
            return None
        self._forecast.note_batch()
        if not gradients.needs_commit:
            self.commit()
        return staleness

    def _insert_rows(self, parts: Sequence[Gradients]) -> None:
        """Makes these parts the pending batch. To the kernels, each part is one asking worker."""
        layout = tuple(tuple(keys.tables) for keys in parts[0].lookups)
        keys = _joined(parts, lambda lookup: lookup.keys)
        counts = _joined(parts, lambda lookup: lookup.counts)
        keys_and_counts = list(zip(keys, counts, strict=True))
        rows_before, rows, refusals = self._run(self._insert_graph, layout, keys_and_counts)
        self._pending = _PendingBatch(parts, layout, keys_and_counts, rows_before, rows)
        numbers = [number for tables in layout for number in tables]
        for place, reason in np.argwhere(refusals.numpy()):
            message = checks.refusal(self._shards[numbers[place]].spec.table, Refusal(reason))
            self._refusal = re.sub(r"\bworker", "server", message)

    def _run(self, graph: Callable[..., Nest], layout: _Layout, *inputs: Nest) -> Nest:
        """Returns `graph(layout, *inputs)`, which is traced once for each layout."""
        key = graph.__name__, layout
        if key not in self._graphs:
            specs = tf.nest.map_structure(
                lambda tensor: tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype), inputs
            )
            function = tf.function(partial(graph, layout), autograph=False)
            self._graphs[key] = function.get_concrete_function(*specs)
        with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            return self._graphs[key](*inputs)

    def _lookups(
        self, layout: _Layout, keys_and_counts: list[tuple[Tensor, Tensor]]
    ) -> list[ReceivedKeys]:
        return [
            ReceivedKeys([self._shards[number] for number in tables], keys, counts, training=True)
            for tables, (keys, counts) in zip(layout, keys_and_counts, strict=True)
        ]

    def _insert_graph(
        self, layout: _Layout, keys_and_counts: list[tuple[Tensor, Tensor]]
    ) -> tuple[list[RowNumbers], list[RowNumbers], Tensor]:
        rows_before, rows_after, refusals = [], [], [checks.no_refusals(0)]
        for lookup in self._lookups(layout, keys_and_counts):
            _, found = self._kernels.lookup(lookup)
            rows, refused = self._kernels.insert_missing(lookup, found)
            rows_before.append(found)
            rows_after.append(rows)
            refusals.append(refused)
        return rows_before, rows_after, tf.concat(refusals, 0)

    def _update_graph(
        self,
        layout: _Layout,
        keys_and_counts: list[tuple[Tensor, Tensor]],
        rows: list[RowNumbers],
        factors: Tensor,
        dense: Tensor,
        gradients: list[Tensor],
    ) -> Tensor:
        """Steps the rows and the slice, and returns the sum of the squares of the slice's gradient."""
        scale, dense_rate, *table_rates = tf.unstack(factors, 2 + len(self._rules))
        count = tf.cast(self._optimizer.iterations + 1, tf.float32)
        steps: dict[Shard, RowStep] = {
            self._shards[number]: RowStep.of(tf.math, rule, rate, count)
            for (number, rule), rate in zip(self._rules.items(), table_rates, strict=True)
        }
        if lookups := self._lookups(layout, keys_and_counts):
            updates = list(map(LookupGradients, lookups, rows, gradients))
            self._kernels.update(updates, steps.__getitem__, scale)
        self._optimizer.learning_rate = dense_rate
        gradient = tf.reshape(dense, self._weights.shape) * scale
        self._optimizer.apply([gradient], [self._weights])
        return 2 * tf.nn.l2_loss(gradient)


def _setup_of(start: RoundStart) -> tuple[object, ...]:
    return len(start.dense.weights), start.optimizer, start.rules


def _joined(
    parts: Sequence[Gradients], field: Callable[[ServerKeys], Array | None]
) -> list[Tensor]:
    """Returns for each lookup one field of all parts, end to end."""
    joined = []
    for lookup in zip(*(part.lookups for part in parts), strict=True):
        arrays = [np.asarray(field(keys)) for keys in lookup]
        joined.append(tf.constant(arrays[0] if len(arrays) == 1 else np.concatenate(arrays)))
    return joined
