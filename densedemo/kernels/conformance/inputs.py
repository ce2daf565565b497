"""Seeded inputs for the conformance cases."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from densedemo.arrays import Array
from densedemo.hashing import MIX_1, MIX_2, mix
from densedemo.kernels.requests import COMBINERS, Request
from densedemo.kernels.tables import TableSpec

EXTREME_KEYS = np.array([-(2**63), 1 - 2**63, -(2**32), -2, -1, 0, 1, 2**32 - 1, 2**63 - 1])
# A kind of feature: the size of its bags (0 if ragged, None without pooling), its combiner, and whether it
# has weights.
Kind = tuple[int | None, str, bool]
UNPOOLED: Kind = (None, "sum", False)
KINDS: list[Kind] = [
    UNPOOLED,
    *((size, c, weighted) for size in (0, 1, 5) for c in COMBINERS for weighted in (False, True)),
]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Table(TableSpec):
    """A table of a case, with its placement and what it overrides of the job's optimizer."""

    placement: str = "rows"
    optimizer: str | None = None
    weight_decay: float | None = None
    l1: float = 0.0
    l2: float = 0.0

    def __repr__(self) -> str:
        return f"table {self.name!r} of width {self.width}"


Pools = dict[Table, ArrayLike]  # the keys that a case draws from, for each table


def keys_with_hashes(hashes: Array) -> Array:
    """Returns the keys that have these hashes under `mix`, which both key indexes use."""
    x = hashes.astype(np.uint64)
    for shift, factor in ((31, MIX_2), (27, MIX_1), (30, 1)):
        x = x ^ x >> np.uint64(shift) ^ x >> np.uint64(2 * shift)
        x *= np.uint64(pow(factor, -1, 2**64))
    assert (mix(x) == hashes).all()
    return x.view(np.int64)


class Draw:
    """Draws random inputs from one seeded generator."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def quarters(self, shape: tuple[int, ...]) -> Array:
        """Returns small multiples of a quarter, whose sums are exact: one lost term shows among millions."""
        return (self.random.integers(-4, 5, shape) / 4).astype(np.float32)

    def normal(self, shape: tuple[int, ...]) -> Array:
        return self.random.standard_normal(shape, np.float32)

    def any_keys(self, count: int) -> Array:
        return self.random.integers(-(2**63), 2**63 - 1, count, endpoint=True)

    def request(
        self, table: Table, pool: ArrayLike, count: int, kind: Kind = UNPOOLED
    ) -> Request[Table]:
        """Requests about `count` keys of the pool. Ragged bags may be empty, and weights zero."""
        size, combiner, weighted = kind
        count -= count % (size or 1)
        keys = self.random.choice(np.asarray(pool, np.int64), count)
        if size is None:
            return Request(table, keys)
        cuts = np.sort(self.random.integers(0, count + 1, count // 3 + 1))
        splits = np.arange(0, count + 1, size) if size else np.concatenate([[0], cuts, [count]])
        weights = np.abs(self.quarters((count,))) * 2 if weighted else None
        return Request(table, keys, splits, weights, combiner, size or None)
