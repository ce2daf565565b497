"""Seeded inputs for the conformance cases."""

import numpy as np
from numpy.typing import ArrayLike

from densedemo.embedding.request import COMBINERS, Request
from densedemo.embedding.table import Table
from densedemo.hashing import MIX_1, MIX_2, mix

EXTREME_KEYS = np.array([-(2**63), 1 - 2**63, -(2**32), -2, -1, 0, 1, 2**32 - 1, 2**63 - 1])
# (the size of all bags, 0 for ragged ones or None for no pooling; the combiner; whether weighted)
Kind = tuple[int | None, str, bool]
UNPOOLED: Kind = (None, "sum", False)
KINDS: list[Kind] = [
    UNPOOLED,
    *((size, c, weighted) for size in (0, 1, 5) for c in COMBINERS for weighted in (False, True)),
]


def keys_with_hashes(hashes: np.ndarray) -> np.ndarray:
    """Undoes `mix`, which both key indexes hash with."""
    x = hashes.astype(np.uint64)
    for shift, factor in ((31, MIX_2), (27, MIX_1), (30, 1)):
        x = x ^ x >> np.uint64(shift) ^ x >> np.uint64(2 * shift)
        x *= np.uint64(pow(factor, -1, 2**64))
    assert (mix(x) == hashes).all()
    return x.view(np.int64)


class Draw:
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def quarters(self, shape: tuple[int, ...]) -> np.ndarray:
        """Small multiples of a quarter, whose sums are exact: one lost term shows among millions."""
        return (self.random.integers(-4, 5, shape) / 4).astype(np.float32)

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32)

    def any_keys(self, count: int) -> np.ndarray:
        return self.random.integers(-(2**63), 2**63 - 1, count, endpoint=True)

    def request(self, table: Table, pool: ArrayLike, count: int, kind: Kind = UNPOOLED) -> Request:
        """About `count` keys from the pool. Ragged bags may be empty, and weights zero."""
        size, combiner, weighted = kind
        count -= count % (size or 1)
        keys = self.random.choice(np.asarray(pool, np.int64), count)
        if size is None:
            return Request(table, keys)
        cuts = np.sort(self.random.integers(0, count + 1, count // 3 + 1))
        splits = np.arange(0, count + 1, size) if size else np.concatenate([[0], cuts, [count]])
        weights = np.abs(self.quarters((count,))) * 2 if weighted else None
        return Request(table, keys, splits, weights, combiner, size or None)

    def kind(self) -> Kind:
        return KINDS[self.random.integers(len(KINDS))] if self.random.random() < 0.7 else UNPOOLED
