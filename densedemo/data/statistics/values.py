"""A feature's values in some samples, in the one form that data files and logs both give."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import farmhash
import numpy as np

from densedemo.arrays import Array
from densedemo.data.features import Bucketized, Feature, Hashed, Hexadecimal, Renumbered
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.hashing import signed


@dataclass(frozen=True)
class Values:
    """What is known of one feature in some samples.

    Attributes:
        is_blank: for each sample, whether it has no value. A data file does not know that of a number.
        keys, names: the keys, and what gives the log's text for some of those.
        lengths: those of a list.
        numbers: those that are not blank, as in the log.
        stored: the numbers as a model gets them, with 0 for a blank.
    """

    is_blank: Array | None
    keys: Array | None = None
    names: Callable[[Array], list[str]] | None = None
    lengths: Array | None = None
    numbers: Array | None = None
    stored: Array | None = None


def blank_key(feature: Feature) -> int | None:
    """Returns the key of a blank, if there is such a key."""
    rule = feature.rule
    if isinstance(rule, Hashed) and not feature.is_list:
        return int(rule.fold(np.array(signed(farmhash.Fingerprint64(rule.salt)))))
    if isinstance(rule, Hexadecimal):
        return rule.slot * rule.stride
    return 0 if isinstance(rule, Bucketized) else None


def values_in(
    samples: Samples, schema: Schema, raw_ids: Mapping[str, Array]
) -> Iterator[tuple[str, Values]]:
    """Yields the values of each feature, number and label of a data file's samples, under its name."""
    for slot, feature in enumerate(schema.single_features):
        keys, blank = samples["keys"][:, slot].astype(np.int64), blank_key(feature)
        is_blank = np.zeros(len(keys), bool) if blank is None else keys[:, 0] == blank
        known = raw_ids.get(feature.rule.array) if isinstance(feature.rule, Renumbered) else None
        yield (
            feature.name,
            Values(is_blank, keys.ravel(), None if known is None else _names_in(known)),
        )
    for name, feature in zip(schema.list_names, schema.list_features, strict=True):
        bags = samples[name]
        yield (
            feature.name,
            Values(bags.lengths == 0, bags.keys.astype(np.int64), lengths=bags.lengths),
        )
    for number, place in zip(schema.numbers, schema.float_places.values(), strict=True):
        stored = samples["floats"][:, place]
        is_blank = ~stored.any(axis=1) if number.length else None
        yield (
            number.name,
            Values(is_blank, numbers=number.as_in_the_log(stored.ravel()), stored=stored.ravel()),
        )
    for name, labels in schema.label_columns(samples).items():
        known = labels[~np.isnan(labels)]
        yield name, Values(np.isnan(labels[:, 0]), numbers=known, stored=known)


def _names_in(raw_ids: Array) -> Callable[[Array], list[str]]:
    return lambda keys: list(map(str, raw_ids[keys]))
