"""The sharded engine: it holds this process's shards, and takes each lookup through `stages.py`."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.embedding.engine import (
    Baseline,
    Engine,
    Saved,
    TableHistory,
    check_values_fit,
    rows_per_piece,
)
from densedemo.embedding.lookup.counts import LookupCounts
from densedemo.embedding.lookup.stages import LocalVectors, ReturnedVectors, ShardGradients, Stages
from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.request import KeyGradients, Rows
from densedemo.embedding.store import cuts
from densedemo.embedding.store.freezing import SavedShard, frozen_rows
from densedemo.embedding.table import Initializer, Table, spec_of
from densedemo.errors import DenseDemoError
from densedemo.kernels.choice import choose_for_gpus, choose_kernels
from densedemo.kernels.core_shard import COUNTERS, LOWEST_RANK, CoreShard, Watermark
from densedemo.kernels.interface import CoreKernels
from densedemo.kernels.requests import AnyRequest, Request, tables_in
from densedemo.kernels.rules import RowStep, Rule
from densedemo.kernels.shard import Shard, ShardRows, ShardSpec
from densedemo.runtime.scopes import outside_scopes

ShardedLookup = ReturnedVectors | LocalVectors
_BYTES_WORTH_COLLECTING = 1 << 25


@dataclass
class Past:
    """What this process knows of a table's past, beside what its shards do."""

    edits: int = 0  # the changes that were no steps
    swept_at: int = 0  # the clock at which it last held no absent key
    tally: dict[str, int] = field(default_factory=dict)  # of the checkpoint that it came from


class ShardedEngine(Engine[ShardedLookup, ShardGradients]):
    name = "sharded"

    def __init__(
        self,
        comm: Communicator,
        seed: int,
        kernels: str,
        announce: Callable[[str], None],
    ) -> None:
        super().__init__(comm, seed)
        self.placements = Placements(comm.size, warn=announce)
        self._lookup_counts = LookupCounts(comm)
        self._kernels = chosen = choose_kernels(kernels, comm, announce)
        self.kernels = chosen.name
        self.description = f"densedemo's sharded engine with {chosen.name} kernels"
        self._is_split = bool(comm.devices.gpus and comm.devices.tables_on_host)
        self.dense_kernels = choose_for_gpus(chosen, comm, announce) if self._is_split else chosen
        self._stages = Stages(comm, self.placements, chosen, self.dense_kernels)
        self.pools, self.freezes = self._stages.pools, isinstance(chosen, CoreKernels)
        self.can_skip = self.freezes
        self._pasts: WeakKeyDictionary[Table, Past] = WeakKeyDictionary()
        self._cut_logs: WeakKeyDictionary[Table, cuts.CutLog] = WeakKeyDictionary()
        self._shards: WeakKeyDictionary[Table, list[Shard]] = WeakKeyDictionary()
        self._names: set[str] = set()  # of the tables allocated since a name last came again
        # Counts what may create, remove or renumber rows, as it is traced or run eagerly.
        self._version = 0

    def lookup(
        self, requests: Sequence[AnyRequest[Table]], training: bool, wire: tf.DType
    ) -> ShardedLookup:
        stages, tables = self._stages, tables_in(requests)
        if not all(table in self._shards for table in tables):
            self.check_fits(tables)
        shards = [self._shards_of(table)[self.comm.local_index()] for table in tables]
        is_alone = self.comm.size == 1 and not self._is_split
        if (
            is_alone
            and isinstance(self._kernels, CoreKernels)
            and self._kernels.prefers_local(tables)
        ):
            return replace(stages.gather_locally(requests, shards, training), version=self._version)
        if early := stages.early_keys(requests, wire):
            lookup = stages.look_up_early(early, shards, training, wire)
        else:
            keys = stages.exchange_keys(requests, training, wire)
            lookup = stages.return_vectors(stages.gather(keys, shards, training), wire)
        if training and self.comm.size > 1:
            self._lookup_counts.add(lookup.gathered.keys)
        return replace(lookup, version=self._version)

    def unpooled(self, lookup: ShardedLookup, i: int) -> tf.Tensor:
        if isinstance(lookup, ReturnedVectors):
            return lookup.gathered.keys.route.unpooled(lookup.vectors, i)
        asked = replace(lookup.asked, requests=[lookup.requests[i].unpooled()])
        return self._stages.core.lookup_local(asked)[0][0]

    def bag_factors(self, request: Request) -> tf.Tensor:
        return self._stages.asking_kernels.bag_factors(request)

    def return_gradients(self, lookup: ShardedLookup, gradients: list[tf.Tensor]) -> ShardGradients:
        if lookup.version != self._version:
            lookup = self._stages.find_again(lookup)
        if isinstance(lookup, ReturnedVectors):
            return self._stages.return_gradients(lookup, gradients)
        return self._stages.keep_gradients(lookup, gradients)

    def replicas_from(self, sent: ShardGradients, summed: tf.Tensor) -> ShardGradients:
        return self._stages.replicas_from(sent, summed)

    def await_gradients(self, sent: ShardGradients) -> ShardGradients:
        return sent.arrived()

    def update(
        self,
        arrived: Sequence[ShardGradients],
        rules: Mapping[Table, tuple[Rule, tf.Tensor]],
        step: tf.Tensor,
        scale: tf.Tensor,
    ) -> None:
        shared: dict[tuple[Rule, int], RowStep] = {}
        by_shard: dict[Shard, RowStep] = {}
        for table, (rule, rate) in rules.items():
            if (rule, id(rate)) not in shared:
                with self.comm.on_host():
                    number = tf.cast(step, tf.float32)
                    shared[rule, id(rate)] = RowStep.of(tf.math, rule, rate, number)
            by_shard |= dict.fromkeys(self._shards_of(table), shared[rule, id(rate)])
        self._stages.update(arrived, by_shard.__getitem__, scale)
        self._version += 1

    def take_back(self, arrived: Sequence[ShardGradients], when: tf.Tensor) -> None:
        if arrived:
            self._stages.core.roll_back([(each.asked, each.found) for each in arrived], when)

    def cut_if_due(self, tables: Sequence[Table]) -> None:
        if shards := {table: self._cores_of(table) for table in tables if table.has_lifetimes}:
            cuts.cut_if_due(self.comm, shards, self._cut_logs)

    def discard(self, arrived: Sequence[ShardGradients]) -> None:
        self._stages.discard(arrived)
        self._version += 1

    def gradients_by_key(self, arrived: ShardGradients) -> dict[Table, KeyGradients]:
        return arrived.by_key()

    def from_keys(
        self, local_index: int, gradients: Mapping[Table, KeyGradients]
    ) -> ShardGradients:
        shards = [self._shards_of(table)[local_index] for table in gradients]
        return self._stages.from_keys(gradients, shards)

    def reseed(self, table: Table, initializer: Initializer) -> None:
        self._edit(table)
        super().reseed(table, initializer)
        for i, shard in enumerate(self._shards.get(table, [])):
            shard.reseed(self._spec(table, i))

    def attach(self, table: Table, rule: Rule) -> None:
        self._edit(table)
        for shard in self._shards_of(table):
            shard.reset_state(rule.state_widths(table.width), rule.state_fill)
        self.rules[table] = rule

    def row_counts(self, table: Table) -> list[int]:
        if table.has_lifetimes:
            return [shard.live_count() for shard in self._cores_of(table)]
        return [shard.row_count() for shard in self._shards_of(table)]

    def take_lookup_counts(self) -> dict[str, list[int]]:
        return self._lookup_counts.take()

    def read(self, table: Table, local_index: int, state: bool = False) -> Iterator[Rows]:
        for rows in self._shards_of(table)[local_index].scan(rows_per_piece(table), state):
            yield rows.keys, rows.matrices

    def write(self, table: Table, keys: np.ndarray, *matrices: np.ndarray) -> None:
        self.write_saved(table, ShardRows(keys, list(matrices)))

    def write_saved(self, table: Table, rows: ShardRows) -> None:
        step, past = rows_per_piece(table), self._edit(table)
        if not (rows.matrices or table.admits) or not self.local_owners:
            return
        for values in rows.matrices[:1]:
            check_values_fit(table, values)
        if table.has_lifetimes:
            clock = int(self._cores_of(table)[0].clock())
            if past.swept_at != clock:  # or a stale row would lend its state
                for core in self._cores_of(table):
                    core.evict(LOWEST_RANK)
            past.swept_at = clock
        else:
            rows = rows._replace(stats=None)
        for owner, shard in zip(self.local_owners, self._shards_of(table), strict=True):
            mine = np.flatnonzero(self.placements[table].holds(rows.keys, owner))
            for piece in np.split(mine, range(step, len(mine), step)):
                with checks.memory_for(f"the rows of table {table.name!r}"):
                    refused = shard.insert(rows.select(piece))
                if refused is not None:
                    raise DenseDemoError(checks.refusal(table, refused))

    def erase(self, table: Table, keys: np.ndarray) -> None:
        if table.rows:
            return super().erase(table, keys)
        self._edit(table)
        for shard in self._shards_of(table):
            with tf.device(shard.spec.device):
                shard.erase(keys)
        return None

    def clear(self, table: Table) -> None:
        self._pasts[table] = Past(self._edit(table).edits)
        for shard in self._shards.get(table, []):
            shard.clear()

    def histories(self, tables: Sequence[Table]) -> list[TableHistory]:
        def figures(table: Table) -> list[int]:
            if table.has_lifetimes:
                return np.sum(
                    [shard.turnover() for shard in self._cores_of(table)], axis=0
                ).tolist()
            return [sum(n * self.saves(table, i) for i, n in enumerate(self.row_counts(table))), 0]

        def history(table: Table, *by_process: list[int]) -> TableHistory:
            *counts, rows, waiting = np.sum(by_process, axis=0).tolist()
            earlier = self._past_of(table).tally
            tally = {
                name: n + earlier.get(name, 0) for name, n in zip(COUNTERS, counts, strict=False)
            }
            clock = int(self._cores_of(table)[0].clock()) if self.freezes else 0
            return TableHistory(clock, tally, rows, waiting)

        return list(map(history, tables, *self.comm.gather(lambda: list(map(figures, tables)))))

    def take_up(self, table: Table, history: TableHistory) -> None:
        past = self._edit(table)
        past.swept_at, past.tally = history.clock, history.tally
        for shard in self._cores_of(table) if self.freezes and history.clock else ():
            shard.set_clock(history.clock)

    def baseline(self, table: Table) -> Baseline:
        shards = self._cores_of(table)
        with checks.memory_for(f"noting which rows of table {table.name!r} change"):
            watermarks = [shard.watermark() for shard in shards]
        rows, log = [each.rows for each in watermarks], self._cut_logs.get(table, ())
        return Baseline(watermarks[0].clock, rows, len(log), self._past_of(table).edits)

    def cuts_since(self, table: Table, baseline: Baseline) -> list[list[int]] | None:
        if self._past_of(table).edits != baseline.edits:
            return None
        return self._cut_logs[table].since(baseline.cuts) if table.capacity else []

    def rows_to_save(
        self, tables: Sequence[Table], state: bool, since: Sequence[Baseline] | None = None
    ) -> Saved:
        if not self.freezes:
            return super().rows_to_save(tables, state)
        shards = [
            SavedShard(
                shard,
                table,
                (index, number),
                Watermark(since[number].clock, since[number].rows[index]) if since else None,
            )
            for number, table in enumerate(tables)
            for index, shard in enumerate(self._cores_of(table))
            if self.saves(table, index)
        ]
        return frozen_rows(shards, state)

    def _edit(self, table: Table) -> Past:
        """Before any change that is no step."""
        if self.pending_save:
            self.pending_save.await_rows()
        self._version += 1
        self._past_of(table).edits += 1
        return self._past_of(table)

    def _past_of(self, table: Table) -> Past:
        return self._pasts.setdefault(table, Past())

    def _cores_of(self, table: Table) -> list[CoreShard]:
        return cast(list[CoreShard], self._shards_of(table))

    def _shards_of(self, table: Table) -> list[Shard]:
        """This process's shards of a table, allocated at its first use."""

        def allocate() -> list[Shard]:
            self._free_earlier_models(table)
            if table.capacity:
                self._cut_logs[table] = cuts.CutLog()
            with checks.memory_for(f"table {table.name!r}"):
                return [self._new_shard(table, i) for i in range(len(self.local_owners))]

        if table not in self._shards:
            if not self.freezes and (option := table.needs_a_core):
                raise DenseDemoError(
                    f"the {self.kernels} kernels do not have the option {option} of table {table.name!r}. "
                    "Use the native or CUDA kernels, which need a C++ compiler; `densedemo doctor` looks."
                )
            self.check_fits([table])
            self._shards[table] = outside_scopes(allocate)
        return self._shards[table]

    def _free_earlier_models(self, table: Table) -> None:
        """A name that comes again suggests a rebuilt model, whose forerunner may be garbage.

        Models hold reference cycles, and Python collects those by their count, not by their memory.
        """
        if table.name in self._names and not self.is_remote:
            self._names.clear()
            held = sum(
                earlier.value_bytes * shard.row_count()
                for earlier, shards in list(self._shards.items())
                for shard in shards
            )
            if held >= _BYTES_WORTH_COLLECTING:
                gc.collect()
        self._names.add(table.name)

    def _new_shard(self, table: Table, local_index: int) -> Shard:
        return self._kernels.new_shard(self._spec(table, local_index))

    def _device_of(self, local_index: int) -> str:
        return self.comm.devices.table_names[local_index]

    def _spec(self, table: Table, local_index: int) -> ShardSpec:
        owner, device = self.local_owners[local_index], self._device_of(local_index)
        initializer = self.initializer_of(table)
        scaled = initializer.given_to(table)
        return ShardSpec(spec_of(scaled, initializer.stream), self.placements[table], owner, device)
