"""Row-wise sharding: the owner of a key is `key mod owners`."""

import math
from collections.abc import Collection

from densedemo.embedding.placement.base import Placement
from densedemo.embedding.request import Tensor
from densedemo.embedding.table import Table


class RowWise(Placement):
    advice = (
        "A key's owner is key mod workers, so hash keys that share a factor with the worker count, "
        "or use another count."
    )

    def owner_of(self, keys: Tensor) -> Tensor:
        return keys % self.owners

    def fixed_keys(self, table: Table, owner: int) -> range:
        return table.fixed_keys[(owner - table.first_key) % self.owners :: self.owners]

    def fixed_row(self, offsets: Tensor) -> Tensor:
        return offsets // self.owners

    def overlapping(self, owners: Collection[int], saved_owners: int) -> list[int]:
        common = math.gcd(self.owners, saved_owners)
        wanted = {owner % common for owner in owners}
        return [shard for shard in range(saved_owners) if shard % common in wanted]
