"""How near a server's tables are to their limits on rows."""

import math
from collections.abc import Iterable

from densedemo.kernels.core_shard import CoreShard

_DECAY = 0.9  # by which a burst of new keys counts less with each later batch


class Headroom:
    """Estimates how many more batches the shards have room for, from their recent growth."""

    def __init__(self, shards: Iterable[CoreShard]) -> None:
        self._rows = {shard: shard.row_count() for shard in shards}
        self._growth = dict.fromkeys(self._rows, 0.0)

    def after_batch(self) -> float:
        batches = math.inf
        for shard, before in self._rows.items():
            rows = self._rows[shard] = shard.row_count()
            growth = self._growth[shard] = max(rows - before, _DECAY * self._growth[shard])
            if growth >= 0.1:
                batches = min(batches, (shard.spec.max_rows - rows) / growth)
        return batches
