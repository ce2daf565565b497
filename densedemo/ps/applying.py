"""How a server applies the gradients that workers push.

A batch first claims rows for its new keys, which a full table refuses, and is then committed. A batch
that is held waits between the two, until the chief has heard that every server has room for it.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from densedemo.embedding import checks
from densedemo.embedding.table import Table
from densedemo.kernels.core_shard import CoreShard
from densedemo.kernels.interface import Kernels, LookupGradients, ReceivedKeys
from densedemo.kernels.rules import RowStep, rule_named
from densedemo.kernels.shard import Refusal, Shard
from densedemo.ps.headroom import Headroom
from densedemo.ps.messages import Dense, Gradients, Receipt, Round
from densedemo.training.step.dense import slots_of

Layout = tuple[tuple[int, ...], ...]  # the tables of each lookup


@dataclass(frozen=True)
class _Claimed:
    """A whole batch whose keys have rows. Each list has an entry for each lookup."""

    parts: Sequence[Gradients]
    layout: Layout
    asked: list[list[tf.Tensor]]  # keys and counts
    found: list[Any]  # the rows that were there before
    rows: list[Any]


class Applier:
    """Applies each batch once, however often its gradients come."""

    def __init__(
        self, given: Round, kernels: Kernels, shards: dict[int, CoreShard], tables: dict[int, Table]
    ) -> None:
        self._kernels, self._shards, self._tables, self._first = kernels, shards, tables, given
        self._weights = keras.Variable(given.dense.weights, name="weights")
        self._optimizer = keras.optimizers.deserialize(given.optimizer)
        self._optimizer.build([self._weights])
        self._slots = {kind: own for kind, (own,) in slots_of(self._optimizer).items()}
        self._rules = {number: rule_named(*fields) for number, fields in given.rules.items()}
        self._functions: dict[tuple[str, Layout], Any] = {}
        self.begin(given)

    def suits(self, given: Round) -> bool:
        first = self._first
        same_size = len(first.dense.weights) == len(given.dense.weights)
        return same_size and (first.optimizer, first.rules) == (given.optimizer, given.rules)

    def begin(self, given: Round) -> None:
        self._number, self._version, self._statistics = (
            given.number,
            given.dense.version,
            given.dense.statistics,
        )
        self._weights.assign(given.dense.weights)
        self._optimizer.iterations.assign(given.iterations)
        for kind, slot in self._slots.items():
            slot.assign(given.dense.state[kind])
        self._floor, self._applied = (
            self._version,
            set[int](),
        )  # all batches below the floor are applied
        self._staged: dict[int, dict[int, Gradients]] = {}
        self._claimed: _Claimed | None = None
        self._refusal: str | None = None  # after which this round applies no more batches
        limited = [self._shards[n] for n in self._rules if self._tables[n].max_rows_per_worker]
        self._headroom = Headroom(limited if given.reports_headroom else [])
        self._batches_of_room = math.inf

    def dense(self, with_state: bool = False) -> Dense:
        state = {kind: slot.numpy() for kind, slot in self._slots.items() if with_state}
        return Dense(self._weights.numpy(), self._statistics, self._version, state)

    def take(self, sent: Gradients) -> Receipt:
        staleness, refusal = None, None
        is_done = sent.batch < self._floor or sent.batch in self._applied
        if sent.round == self._number and not is_done:
            if not (self._refusal or self._claimed):
                staleness = self._stage(sent)
            refusal = self._refusal
        return Receipt(self.dense(), staleness, refusal, self._batches_of_room)

    def commit(self) -> None:
        """Applies the batch that has claimed its rows."""
        claimed, self._claimed = self._claimed, None
        assert claimed
        parts, first = claimed.parts, claimed.parts[0]
        self._version += 1  # first, so that the chief can tell if the update stops halfway
        numbers = np.array(
            [1 / first.samples, *(rate for _, rate in sorted(first.rates.items()))], np.float32
        )
        dense = sum((part.dense for part in parts[1:]), first.dense)
        given = tf.constant(numbers), tf.constant(dense), _joined(parts, "gradients")
        update = partial(self._update, sorted(first.rates))
        self._run("update", update, claimed.layout, claimed.asked, claimed.rows, *given)
        # Stale changes must not add up: two that each take a variance towards 0 would make it negative.
        change = sum(part.statistics[1] for part in parts) / np.float32(first.samples)
        self._statistics = first.statistics[0] + change
        self._applied.add(first.batch)
        while self._floor in self._applied:
            self._applied.remove(self._floor)
            self._floor += 1

    def roll_back(self) -> None:
        """Removes the rows that were claimed for a batch that will not be applied."""
        if claimed := self._claimed:
            lookups = self._received(claimed.layout, claimed.asked)
            for asked, found in zip(lookups, claimed.found, strict=True):
                self._kernels.undo_insert(asked, found)
        self._claimed = None

    def _stage(self, sent: Gradients) -> int | None:
        """Returns the staleness, if this part completes its batch."""
        staged = self._staged.setdefault(sent.batch, {})
        staged[sent.part] = sent
        if len(staged) < sent.parts:
            return None
        staleness = self._version - sent.version
        self._claim([part for _, part in sorted(self._staged.pop(sent.batch).items())])
        if self._refusal:
            self.roll_back()
            return None
        self._batches_of_room = self._headroom.after_batch()
        if not sent.is_held:
            self.commit()
        return staleness

    def _claim(self, parts: Sequence[Gradients]) -> None:
        """The parts stand where the other runners have their workers."""
        layout = tuple(tuple(asked.tables) for asked in parts[0].lookups)
        asked = [*map(list, zip(_joined(parts, "keys"), _joined(parts, "counts"), strict=True))]
        found, rows, refusals = self._run("claim", self._claim_rows, layout, asked)
        self._claimed = _Claimed(parts, layout, asked, found, rows)
        for place, reason in np.argwhere(refusals.numpy()):
            table = self._tables[[number for own in layout for number in own][place]]
            self._refusal = re.sub(r"\bworker", "server", checks.refusal(table, Refusal(reason)))

    def _run(self, name: str, graph: Callable[..., Any], layout: Layout, *given: Any) -> Any:
        """Calls `graph` with the lookups, whose tensors are the first of `given`, and then the rest."""
        if (name, layout) not in self._functions:
            function = tf.function(
                lambda asked, *rest: graph(self._received(layout, asked), *rest), autograph=False
            )
            specs = tf.nest.map_structure(
                lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype), given
            )
            self._functions[name, layout] = function.get_concrete_function(*specs)
        with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            return self._functions[name, layout](*given)

    def _received(self, layout: Layout, asked: list[list[tf.Tensor]]) -> list[ReceivedKeys]:
        return [
            ReceivedKeys([self._shards[number] for number in tables], keys, counts, training=True)
            for tables, (keys, counts) in zip(layout, asked, strict=True)
        ]

    def _claim_rows(self, lookups: list[ReceivedKeys]) -> tuple[list[Any], list[Any], tf.Tensor]:
        found, rows, refusals = [], [], [checks.no_refusals(0)]
        for asked in lookups:
            found.append(self._kernels.lookup(asked)[1])
            own, refused = self._kernels.insert_missing(asked, found[-1])
            rows.append(own)
            refusals.append(refused)
        return found, rows, tf.concat(refusals, 0)

    def _update(
        self,
        rated: list[int],
        lookups: list[ReceivedKeys],
        rows: list[Any],
        numbers: tf.Tensor,
        dense: tf.Tensor,
        gradients: list[tf.Tensor],
    ) -> None:
        scale, *given = tf.unstack(numbers, 1 + len(rated))
        rates = dict(zip(rated, given, strict=True))
        claimed = [LookupGradients(*each) for each in zip(lookups, rows, gradients, strict=True)]
        count = tf.cast(self._optimizer.iterations + 1, tf.float32)
        steps: dict[Shard, RowStep] = {
            self._shards[n]: RowStep.of(tf.math, rule, rates[n], count)
            for n, rule in self._rules.items()
        }
        if claimed:
            self._kernels.update(claimed, steps.__getitem__, scale)
        self._optimizer.learning_rate = rates[-1]
        self._optimizer.apply([tf.reshape(dense, self._weights.shape) * scale], [self._weights])


def _joined(parts: Sequence[Gradients], field: str) -> list[tf.Tensor]:
    """Returns for each lookup that array of all parts, end to end."""
    by_lookup = zip(*([getattr(a, field) for a in part.lookups] for part in parts), strict=True)
    return [tf.constant(own[0] if len(own) == 1 else np.concatenate(own)) for own in by_lookup]
