"""What is known of an engine's tables beside their rows."""

from dataclasses import astuple
from weakref import WeakKeyDictionary

from densedemo.arrays import Array
from densedemo.comm.base import Communicator
from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.store.caches import Caches
from densedemo.embedding.table import Initializer, Table
from densedemo.hashing import initial_values
from densedemo.kernels.rules import Rule


class Catalog:
    """Each table's placement, cache, optimizer rule and initial values. An entry is freed with its table.

    Attributes:
        local_owners: the owners whose rows this process reads and writes; by default its own workers.
        in_own_memory: whether their rows take this process's memory, and not that of others.
        rules: the rule of each table that has optimizer state. `Store.reset_state` notes it.
        restored_initializers: those that replace what the seed gives. `Store.reseed` notes them.
    """

    def __init__(
        self,
        comm: Communicator,
        seed: int,
        placements: Placements | None = None,
        local_owners: range | None = None,
        in_own_memory: bool = True,
        caches: Caches | None = None,
    ) -> None:
        self.caches = caches or Caches()
        self.comm = comm
        self.seed = seed
        self.placements = placements or Placements(comm.size)
        self.local_owners = comm.local_ranks if local_owners is None else local_owners
        self.in_own_memory = in_own_memory
        self.rules: WeakKeyDictionary[Table, Rule] = WeakKeyDictionary()
        self.restored_initializers: WeakKeyDictionary[Table, Initializer] = WeakKeyDictionary()

    def state_of(self, table: Table) -> dict[str, int]:
        """Returns the names and widths of the table's matrices of optimizer state."""
        return self.rules[table].state(table.width) if table in self.rules else {}

    def initializer_of(self, table: Table) -> Initializer:
        return self.restored_initializers.get(table) or Initializer.of(
            self.seed, table.name, table.init_scale, table.is_normal
        )

    def initial_values(self, table: Table, keys: Array) -> Array:
        return initial_values(keys, table.width, *astuple(self.initializer_of(table)))

    def is_primary(self, table: Table, local_index: int) -> bool:
        """Returns whether that owner's rows count. Of a replicated table, only the first copy does."""
        return self.local_owners[local_index] in self.placements[table].owners

    def distinct_shards(self, table: Table) -> range:
        """Returns the indices of the local owners that hold each of this process's rows once."""
        indices = range(len(self.local_owners))
        return indices[:1] if self.placements[table].is_replicated else indices
