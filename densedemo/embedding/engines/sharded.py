"""The sharded engine: it holds this process's shards, and takes each lookup through `stages.py`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from densedemo.comm.base import Communicator, outside_scopes
from densedemo.embedding import checks
from densedemo.embedding.engines.base import Engine, rows_per_piece
from densedemo.embedding.kernels.choice import choose_kernels
from densedemo.embedding.kernels.interface import Shard, ShardSpec
from densedemo.embedding.kernels.portable.lookup import PortableKernels
from densedemo.embedding.request import Request, Rows, tables_in
from densedemo.embedding.rules import Rule
from densedemo.embedding.stages import LocalVectors, ReturnedVectors, ShardGradients, Stages
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError

ShardedLookup = ReturnedVectors | LocalVectors


class ShardedEngine(Engine[ShardedLookup, ShardGradients]):
    name = "sharded"

    def __init__(
        self, comm: Communicator, seed: int, kernels: str, announce: Callable[[str], None]
    ) -> None:
        super().__init__(comm, seed)
        self._kernels = chosen = choose_kernels(kernels, comm, announce)
        self.kernels = chosen.name
        self.description = f"densedemo's sharded engine with {chosen.name} kernels"
        self.dense_kernels = None if comm.devices.gpus and comm.devices.tables_on_host else chosen
        self._stages = Stages(comm, self.placement, chosen, self.dense_kernels or PortableKernels())
        self._shards: WeakKeyDictionary[Table, list[Shard]] = WeakKeyDictionary()

    def lookup(self, requests: Sequence[Request], training: bool, wire: tf.DType) -> ShardedLookup:
        stages, tables = self._stages, tables_in(requests)
        if not all(table in self._shards for table in tables):
            self.check_fits(tables)
        shards = [self._shards_of(table)[self.comm.local_index()] for table in tables]
        if self.comm.size == 1 and self.dense_kernels and self._kernels.suits_local(tables):
            return stages.gather_locally(requests, shards)
        keys = stages.exchange_keys(requests, training)
        return stages.return_vectors(stages.gather(keys, shards), wire)

    def unpooled(self, lookup: ShardedLookup, i: int) -> tf.Tensor:
        if isinstance(lookup, ReturnedVectors):
            return lookup.gathered.keys.route.unpooled(lookup.vectors, i)
        asked = replace(lookup.asked, requests=[lookup.requests[i].unpooled()])
        return self._kernels.serve_locally(asked)[0][0]

    def bag_factors(self, request: Request) -> tf.Tensor:
        return self._kernels.bag_factors(request)

    def return_gradients(self, lookup: ShardedLookup, gradients: list[tf.Tensor]) -> ShardGradients:
        if isinstance(lookup, ReturnedVectors):
            return self._stages.return_gradients(lookup, gradients)
        return self._stages.keep_gradients(lookup, gradients)

    def update(
        self,
        arrived: Sequence[ShardGradients],
        rule: Rule,
        rate: tf.Tensor,
        step: tf.Tensor,
        scale: tf.Tensor,
    ) -> None:
        rate = rule.rate_at(tf.math, rate, tf.cast(step, tf.float32))
        self._stages.update(arrived, rule, rate, scale)

    def attach(self, table: Table, rule: Rule) -> None:
        for shard in self._shards_of(table):
            shard.reset_state(rule.state_widths(table.width), rule.state_fill)
        self.rules[table] = rule

    def row_counts(self, table: Table) -> list[int]:
        return [shard.row_count() for shard in self._shards_of(table)]

    def read(self, table: Table, local_index: int, state: bool = False) -> Iterator[Rows]:
        shard, step = self._shards_of(table)[local_index], rows_per_piece(table)
        rows, matrices = shard.row_count(), 1 + state * len(self.state_of(table))
        for start in range(0, rows, step):
            yield shard.read(start, min(start + step, rows), matrices)

    def write(self, table: Table, keys: np.ndarray, *matrices: np.ndarray) -> None:
        step = rows_per_piece(table)
        for owner, shard in zip(self.local_owners, self._shards_of(table), strict=True):
            mine = np.flatnonzero(self.placement.owner_of(keys) == owner)
            for piece in np.split(mine, range(step, len(mine), step)):
                with checks.memory_for(f"the rows of table {table.name!r}"):
                    refused = shard.write(keys[piece], [matrix[piece] for matrix in matrices])
                if refused is not None:
                    raise DenseDemoError(checks.refusal(table, refused))

    def clear(self, table: Table) -> None:
        for shard in self._shards.get(table, []):
            shard.clear()

    def _shards_of(self, table: Table) -> list[Shard]:
        """This process's shards of a table, allocated at its first use."""

        def allocate(owner: int, device: str) -> Shard:
            spec = ShardSpec.of(table, self.placement, owner, self.seed_of(table), device)
            with checks.memory_for(f"table {table.name!r}"):
                return self._kernels.new_shard(spec)

        if table not in self._shards:
            self.check_fits([table])
            places = self.local_owners, self.comm.devices.table_names
            self._shards[table] = outside_scopes(lambda: list(map(allocate, *places)))
        return self._shards[table]
