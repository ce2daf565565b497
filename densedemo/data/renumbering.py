"""Carries keys from one file of sequences to another, which numbers its items otherwise."""

from collections.abc import Mapping

import numpy as np

from densedemo.arrays import Array
from densedemo.data.samples import Bags, Samples
from densedemo.data.schema import ITEM_IDS, TIMES

UNKNOWN = -1  # the key of an item that the other numbering lacks


def has_item_ids(raw_ids: Mapping[str, Array]) -> bool:
    """Returns whether these ids, of a file or a checkpoint, are those of sequences' items."""
    return set(ITEM_IDS.arrays) <= raw_ids.keys()


def keys_among(wanted: Mapping[str, Array], given: Mapping[str, Array]) -> Array:
    """Returns, for each key of the `given` ids, that of the same item among the `wanted` ones."""
    hashes, own = wanted[ITEM_IDS.array], given[ITEM_IDS.array]
    places = np.minimum(np.searchsorted(hashes, own), len(hashes) - 1)
    return np.where(hashes[places] == own, places, UNKNOWN)


def renumbered(samples: Samples, keys: Array) -> Samples:
    """Returns samples with the keys that `keys_among` gave. Histories lose their unknown items."""
    history: Bags = samples["list_0"]
    items = keys[history.keys]
    users = np.repeat(np.arange(len(history)), history.lengths)
    lengths = np.bincount(users[items != UNKNOWN], minlength=len(history))
    changed: Samples = {"list_0": Bags(items[items != UNKNOWN], lengths)}
    if TIMES in samples:
        changed[TIMES] = Bags(samples[TIMES].keys[items != UNKNOWN], lengths)
    if "labels" in samples:
        changed["labels"] = keys[samples["labels"]]
    return samples | changed
