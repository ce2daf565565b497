"""What a checkpoint notes of each feature of its training data. It comes from a sample of that data."""

from collections.abc import Sequence

import msgspec
import numpy as np

from densedemo.arrays import Array
from densedemo.data.samples import Samples, concatenate
from densedemo.data.schema import Schema
from densedemo.data.statistics.tally import MOST_FREQUENT
from densedemo.data.statistics.values import Values, values_in

_DECILES = np.arange(1, 10) / 10


class FeatureReference(msgspec.Struct, omit_defaults=True):
    """One feature, number or label, as a model got it. The names of these fields are a format.

    Attributes:
        samples: how many independent samples its shares are worth. That is few where whole stretches
            are alike, as in the hour of a log that is sorted by time.
        blank: the share of samples without a value, or for a number the share of zeros.
        keys: the mean count of keys in a sample.
        frequent: the most frequent keys, each with its share of all keys.
        novel: the share of keys that only one stretch of the sample has. Fresh data of the same kind
            has at most about that share of new keys.
        mean, deciles: of numbers. Each decile comes with the share of numbers at or below it.
    """

    samples: int
    blank: float
    keys: float | None = None
    frequent: list[tuple[int, float]] = []
    novel: float | None = None
    mean: float | None = None
    deciles: list[tuple[float, float]] = []


Reference = dict[str, FeatureReference]  # By name.


def reference_of(stretches: Sequence[Samples], schema: Schema) -> Reference:
    """Returns the reference of a sample that was read in stretches."""
    sizes = [len(stretch["keys"]) for stretch in stretches]
    if not sum(sizes):
        return {}
    stretch_of = np.repeat(np.arange(len(sizes)), sizes)
    by_name = values_in(concatenate(stretches), schema, {})
    return {name: _of_feature(values, stretch_of) for name, values in by_name}


def _of_feature(values: Values, stretch_of: Array) -> FeatureReference:
    is_blank = np.asarray(
        values.stored == 0 if values.is_blank is None else values.is_blank
    ).ravel()
    reference = FeatureReference(len(stretch_of), _short(is_blank.mean()))
    marks = [(is_blank, stretch_of)]  # The items behind each share, with the stretch of each.
    if (stored := values.stored) is not None and len(stored):
        ordered = np.sort(stored)
        edges = np.unique(ordered[(_DECILES * len(ordered)).astype(int)])
        shares = np.searchsorted(ordered, edges, "right") / len(ordered)
        reference.mean = _short(stored.mean(dtype=float))
        reference.deciles = list(zip(edges.tolist(), map(_short, shares), strict=True))
        stretches = stretch_of[np.arange(len(stored)) * len(stretch_of) // len(stored)]
        marks += [(stored <= edge, stretches) for edge in edges]
    if (keys := values.keys) is not None:
        reference.keys = _short(len(keys) / len(stretch_of))
    if keys is not None and len(keys):
        lengths = len(keys) // len(stretch_of) if values.lengths is None else values.lengths
        stretches = np.repeat(stretch_of, lengths)
        distinct, first, places, counts = np.unique(keys, True, True, True)
        is_spread = np.bincount(places, stretches != stretches[first][places]) > 0
        reference.novel = _short(counts[~is_spread].sum() / len(keys))
        # A key that only one stretch has may be frequent only there, as a user is in a log sorted by user.
        top = [
            i
            for i in np.argsort(-counts * is_spread, kind="stable")[:MOST_FREQUENT]
            if is_spread[i]
        ]
        reference.frequent = [(int(distinct[i]), _short(counts[i] / len(keys))) for i in top]
        marks += [(places == i, stretches) for i in top]
    reference.samples = min(reference.samples, _independent_samples(marks))
    return reference


def _independent_samples(marks: Sequence[tuple[Array, Array]]) -> int:
    """Returns the size of a random sample whose shares would vary as much as these do between stretches."""
    of_one_sample = of_all = 0.0
    for is_marked, stretches in marks:
        share = is_marked.mean()
        of_one_sample += share * (1 - share)
        of_all += np.square(np.bincount(stretches, is_marked - share) / len(stretches)).sum()
    return max(int(of_one_sample / max(of_all, 1e-18)), 1) if of_one_sample else len(marks[0][1])


def _short(value: float) -> float:
    return float(f"{value:.4g}")
