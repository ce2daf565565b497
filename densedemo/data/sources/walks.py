"""Generates users' sequences, in which most items follow from the one before."""

import numpy as np

from densedemo.arrays import Array
from densedemo.data.samples import Bags, Samples, ranges
from densedemo.data.schema import Schema
from densedemo.hashing import random_bits, salt

# These quantiles of a user's count of training items are those of MovieLens 1M, up to 201.
_LENGTHS = {0: 19, 0.1: 26, 0.25: 43, 0.5: 95, 0.625: 139, 0.742: 201, 1: 201}
_JUMPS = 0.2  # the share of items that are drawn afresh
_LONGEST_PAUSE = 18  # Seconds between two events go up to 2 to this power.


def walks(schema: Schema, seed: int, users: range) -> Samples:
    """Returns the training samples of these users. A user goes on to the next key, or jumps to any."""
    assert schema.key_ranges
    (_, items), numbers = schema.key_ranges[0], np.arange(users.start, users.stop)

    def uniform(counters: Array, what: str) -> Array:
        return random_bits(counters.astype(np.uint64), salt(seed, what)) / 2.0**64

    lengths = np.interp(uniform(numbers, "lengths"), list(_LENGTHS), list(_LENGTHS.values()))
    lengths = np.minimum(lengths.round().astype(np.int64), schema.max_length + 1)
    counters, places = ranges(numbers << 20, lengths), ranges(0 * numbers, lengths)
    jumps = (places == 0) | (uniform(counters, "jumps") < _JUMPS)
    events = np.arange(len(counters))
    since = events - np.maximum.accumulate(events * jumps)
    keys = ((uniform(counters - since, "items") * items).astype(np.int64) + since) % items
    times = np.cumsum((2 ** (uniform(counters, "pauses") * _LONGEST_PAUSE)).astype(np.int64))
    return {
        "keys": np.zeros((len(numbers), 0, 1), np.int64),
        "list_0": Bags(keys, lengths),
        "times": Bags(times - times[events - places], lengths),
        "labels": keys[np.cumsum(lengths) - 1, np.newaxis],
    }
