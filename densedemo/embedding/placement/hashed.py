"""`hashed`: no pattern in the keys favours an owner.

A block of `owners` consecutive keys gives each owner one, as under `rows`, but turned round the owners by a
hash of the block's number. So a fixed shard still finds a key's row by division, and needs no index.
"""

import numpy as np

from densedemo.embedding.placement.base import Placement
from densedemo.embedding.request import Tensor
from densedemo.embedding.table import Table
from densedemo.hashing import GOLDEN, MIX_1, MIX_2, signed


class Hashed(Placement):
    name = "hashed"

    def owner_of(self, keys: Tensor) -> Tensor:
        return (keys % self.owners + self._rotation(keys // self.owners)) % self.owners

    def fixed_rows(self, table: Table, worker: int) -> range:
        if not table.rows:
            return range(0)
        ends = np.array(table.valid_keys) // self.owners * self.owners
        starts = range(ends[0], ends[1] + 1, self.owners)
        first, last = self.keys_from(ends, worker).tolist()
        return starts[first < table.valid_keys[0] : len(starts) - (last > table.valid_keys[1])]

    def keys_from(self, starts: Tensor, worker: int) -> Tensor:
        return starts + (worker - self._rotation(starts // self.owners)) % self.owners

    def _rotation(self, blocks: Tensor) -> Tensor:
        """Only operators, which NumPy and TensorFlow both have. Products wrap, and `//` shifts."""
        x = blocks * signed(GOLDEN)
        x = (x ^ x // 2**32) * signed(MIX_1)
        x = (x ^ x // 2**29) * signed(MIX_2)
        return x // 2**32 % 2**32 * self.owners // 2**32
