"""`hashed`: no pattern in the keys favours an owner.

A block of as many consecutive keys as there are owners gives each one key, as under `rows`, but turned round
the owners by a hash of the block's number. So a fixed shard finds a key's row by division, with no index.
"""

from dataclasses import dataclass

import numpy as np

from densedemo.embedding.placement.base import Placement
from densedemo.embedding.request import Tensor
from densedemo.embedding.table import Table
from densedemo.hashing import GOLDEN, MIX_1, MIX_2, signed


@dataclass(frozen=True)
class Hashed(Placement):
    """The planner may give a table only a `group` of the workers, so that fewer partial sums come back."""

    name = "hashed"
    group: range | None = None

    @property
    def owners(self) -> range:
        return self.group or range(self.workers)

    def owner_of(self, keys: Tensor) -> Tensor:
        count = len(self.owners)
        return self.owners.start + (keys % count + self._rotation(keys // count)) % count

    def fixed_rows(self, table: Table, worker: int) -> range:
        if not table.rows or worker not in self.owners:
            return range(0)
        count, (lowest, highest) = len(self.owners), table.valid_keys
        starts = range(lowest // count * count, highest + 1, count)
        first, last = self.keys_from(np.array([starts[0], starts[-1]]), worker).tolist()
        return starts[first < lowest : len(starts) - (last > highest)]

    def keys_from(self, starts: Tensor, worker: int) -> Tensor:
        count = len(self.owners)
        return starts + (worker - self.owners.start - self._rotation(starts // count)) % count

    def _rotation(self, blocks: Tensor) -> Tensor:
        """Only operators, which NumPy and TensorFlow both have. Products wrap, and `//` shifts."""
        x = blocks * signed(GOLDEN)
        x = (x ^ x // 2**32) * signed(MIX_1)
        x = (x ^ x // 2**29) * signed(MIX_2)
        return x // 2**32 % 2**32 * len(self.owners) // 2**32
