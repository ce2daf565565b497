"""Holds the words that a worker sends to what its requests and placements call for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.testing import assert_array_equal

from densedemo.arrays import Array
from densedemo.kernels.conformance import reference
from densedemo.kernels.conformance.inputs import Table
from densedemo.kernels.requests import Request
from densedemo.kernels.routing import Routing


@dataclass(frozen=True)
class Segment:
    """The gradient of key `places[i]`, among the table's keys, adds to that of vector `targets[i]`."""

    table: Table
    places: Array
    targets: Array
    vectors: int

    def sums(self, by_key: Array) -> Array:
        return reference.sum_by(self.targets, by_key[self.places], self.vectors)


def check(
    requests: Sequence[Request[Table]],
    routing: Routing[Table],
    counts: Array,
    words: Array,
) -> list[Segment]:
    """Checks one worker's words, and returns their segments, by owner and then by table."""
    assert len(words) == counts[:, 0].sum(), f"{len(words)} words were sent, not as the counts say"
    parts = iter(np.split(words, np.cumsum(counts[:, 0])))
    return [
        _check(requests, routing, table, owner, next(parts), counts[owner, 1, i])
        for owner in range(routing.workers)
        for i, table in enumerate(routing.tables)
    ]


def _check(
    requests: Sequence[Request[Table]],
    routing: Routing[Table],
    table: Table,
    owner: int,
    words: Array,
    vectors: int,
) -> Segment:
    own, placement = [r for r in requests if r.table is table], routing.placements[table]
    pooled = [r if r.owners_can_pool else r.unpooled() for r in own]
    all_keys = np.concatenate([r.keys for r in own])
    all_bags = np.concatenate([(i << 32) + reference.bag_of_key(r) for i, r in enumerate(pooled)])
    places = np.flatnonzero(placement.owner_of(all_keys) == owner)
    keys, distinct = all_keys[places], np.unique(all_keys[places])
    _, starts = np.unique(all_bags[places], return_index=True)
    vector_bytes = 2 * routing.float_bytes * table.width
    as_bags = 8 * (len(keys) + len(starts) + 1) + vector_bytes * len(starts)
    if (
        vector_bytes
        and not placement.is_replicated
        and as_bags < (8 + vector_bytes) * len(distinct)
    ):
        assert_array_equal(words, np.concatenate([keys, starts, [len(keys)]]), "an owner's bags")
        assert vectors == len(starts), f"{vectors} vectors are asked for, for {len(starts)} bags"
        return Segment(table, places[starts], np.arange(vectors), vectors)
    order = np.argsort(words)
    assert_array_equal(words[order], distinct, "the keys routed to an owner")
    assert vectors == len(words), f"{vectors} vectors are asked for, for {len(words)} keys"
    return Segment(table, places, order[np.searchsorted(distinct, keys)], vectors)
