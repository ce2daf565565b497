"""`rows`: the owner of a key is `key mod workers`."""

import math
from collections.abc import Collection

from densedemo.embedding.placement.base import Placement
from densedemo.embedding.request import Tensor
from densedemo.embedding.table import Table


class RowWise(Placement):
    name = "rows"

    def owner_of(self, keys: Tensor) -> Tensor:
        return keys % self.workers

    def fixed_rows(self, table: Table, worker: int) -> range:
        return table.fixed_keys[(worker - table.first_key) % self.workers :: self.workers]

    def fixed_row(self, offsets: Tensor) -> Tensor:
        """The rows, in their owners' shards, of the keys that lie so far above a table's first."""
        return offsets // self.workers

    def parts_to_read(self, workers: Collection[int], saved: Placement) -> list[int]:
        if not isinstance(saved, RowWise):
            return super().parts_to_read(workers, saved)
        common = math.gcd(self.workers, saved.workers)
        wanted = {worker % common for worker in workers}
        return [shard for shard in range(saved.workers) if shard % common in wanted]
