"""Makes the keys of a cross from those of its members. `serving/preprocessing.py` does the same."""

from collections.abc import Sequence

import numpy as np

from densedemo.arrays import Array
from densedemo.data.converters import fingerprint
from densedemo.data.features import Crossed
from densedemo.data.samples import Bags, ranges

_KEYS_AT_ONCE = 1 << 18


def sizes_of(members: Sequence[Bags]) -> Array:
    """Returns how many combinations each row has. It is a float, which a large product cannot overflow."""
    return np.prod([bags.lengths for bags in members], axis=0, dtype=np.float64)


def crossed_keys(rule: Crossed, members: Sequence[Bags], lengths: Array) -> Array:
    """Returns the first `lengths` combinations of each row, in which the last member changes fastest.

    The members' keys must not have been folded into buckets.
    """
    starts = [np.cumsum(bags.lengths) - bags.lengths for bags in members]
    cuts = np.searchsorted(
        np.cumsum(lengths), np.arange(_KEYS_AT_ONCE, lengths.sum(), _KEYS_AT_ONCE)
    )
    hashes = []
    for some in np.split(np.arange(len(lengths)), cuts):
        rows, rest = np.repeat(some, lengths[some]), ranges(np.zeros_like(some), lengths[some])
        words = np.full((len(rows), 1 + len(members)), rule.seed, np.int64)
        for i in reversed(range(len(members))):
            rest, place = np.divmod(rest, members[i].lengths[rows])
            words[:, 1 + i] = members[i].keys[starts[i][rows] + place]
        hashes.append(fingerprint.of_rows(words))
    return rule.fold(np.concatenate(hashes))
