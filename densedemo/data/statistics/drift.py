"""Finds the features of some data that differ much from what a model was trained on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from densedemo.arrays import Array
from densedemo.data.features import Feature, Hashed, Label, Number
from densedemo.data.statistics.reference import FeatureReference
from densedemo.data.statistics.tally import Tally, merged_counts
from densedemo.data.statistics.values import blank_key

# A change must pass its limit, and also what chance could give with so few samples.
_BLANK_LIMIT, _SHARE_LIMIT, _RATIO_LIMIT = 0.1, 0.2, 1.5
_NEARLY_ALL = 0.98


@dataclass(frozen=True)
class Drift:
    """One way in which a feature has changed, with a figure from `trained` data and from the data `now`."""

    feature: str
    kind: str
    trained: float | None
    now: float | None
    message: str


@dataclass(frozen=True)
class NewKeys:
    """The `share` of a feature's keys that have no row, and the most that unchanged data would have."""

    share: float
    expected: float


def stored_keys(feature: Feature, tally: Tally, is_log: bool) -> tuple[Array, Array]:
    """Returns `Tally.counts` as a model gets them. A log's ids are counted before any folding."""
    keys, counts = tally.counts()
    if is_log and isinstance(feature.rule, Hashed) and feature.rule.buckets:
        return merged_counts([(feature.rule.fold(keys), counts)])
    return keys, counts


class Comparison:
    """One feature's tally beside its reference."""

    def __init__(self, title: str, tally: Tally, before: FeatureReference | None) -> None:
        self._title, self._tally, self._before = title, tally, before
        self._samples = max(min(tally.samples, before.samples if before else tally.samples), 1)
        self._chance = 2 / math.sqrt(self._samples)  # Four standard errors of a share, at most.

    def of_keys(
        self, feature: Feature, keys: Array, counts: Array, new: NewKeys | None
    ) -> Iterator[Drift]:
        """Yields the drifts of a feature with keys, given its `stored_keys`."""
        tally, before, total = self._tally, self._before, max(int(counts.sum()), 1)

        def share_of(key: int) -> float:
            place = int(np.searchsorted(keys, key))
            return (
                float(counts[place] / total) if keys[place : place + 1].tolist() == [key] else 0.0
            )

        blank = blank_key(feature)
        blanks = (tally.blanks or 0) / tally.samples if blank is None else share_of(blank)
        if before and (found := list(self._blanks(before.blank, blanks, "blank"))):
            yield from found  # All else would follow from it.
            return
        is_all_new = new and new.share > _NEARLY_ALL > new.expected + self._chance
        if new and (is_all_new or new.share - new.expected > _SHARE_LIMIT + self._chance):
            message = (
                f"{new.share:.1%} of its keys have no row, and up to {new.expected:.1%} is usual"
            )
            yield Drift(self._title, "new_keys", new.expected, new.share, message)
            return
        if not before:
            return
        if feature.is_list and before.keys is not None:
            lengths, times = np.array(list(tally.lengths.items())).T
            mean = float(feature.stored_lengths(lengths) @ times / tally.samples)
            if self._ratio_differs(before.keys, mean):
                message = f"its lists have {mean:.3g} items on average, and had {before.keys:.3g}"
                yield Drift(self._title, "lengths", before.keys, mean, message)
        changes = [share_of(key) - share for key, share in before.frequent]
        moved = (sum(map(abs, changes)) + abs(sum(changes))) / 2
        # A key that is not among the frequent ones may still have filled a stretch of the sample.
        then, now = (
            max([1 / 32, *(s for _, s in before.frequent)]),
            float(counts.max(initial=0) / total),
        )
        if len(keys) and moved > _SHARE_LIMIT + self._chance:
            message = f"at least {moved:.0%} of its keys have moved to other values"
            yield Drift(self._title, "frequencies", 0.0, moved, message)
        elif now - then > _SHARE_LIMIT + self._chance:
            message = f"one value makes up {now:.1%} of its keys, and none had more than {then:.1%}"
            yield Drift(self._title, "frequencies", then, now, message)

    def of_numbers(self, item: Number | Label) -> Iterator[Drift]:
        """Yields the drifts of a number, a vector or a label."""
        tally, before = self._tally, self._before
        if not before:
            return
        if isinstance(item, Number) and not item.length:
            found = list(self._blanks(before.blank, tally.zeros / tally.samples, "blank or 0"))
        else:
            found = list(self._blanks(before.blank, (tally.blanks or 0) / tally.samples, "blank"))
        yield from found
        if found or not (tally.stored and before.deciles) or before.mean is None:
            return
        shares, mean = tally.at_or_below / tally.stored, tally.stored_total / tally.stored
        gaps = np.abs(shares - [share for _, share in before.deciles])
        if isinstance(item, Label) and not item.is_real:
            if gaps.max() > _SHARE_LIMIT + self._chance or self._ratio_differs(before.mean, mean):
                message = f"{mean:.2%} of its samples are positive, and {before.mean:.2%} were"
                yield Drift(self._title, "rate", before.mean, float(mean), message)
        elif gaps.max() > _SHARE_LIMIT + self._chance:
            (edge, then), now = before.deciles[gaps.argmax()], float(shares[gaps.argmax()])
            edge = float(item.as_in_the_log(np.array(edge))) if isinstance(item, Number) else edge
            message = f"{now:.0%} of its values are {edge:.6g} or less, and {then:.0%} were"
            yield Drift(self._title, "distribution", then, now, message)

    def _blanks(self, then: float, now: float, what: str) -> Iterator[Drift]:
        has_gone = now == 1 and (1 - then) * self._samples > 20  # Also if it was rare before.
        if has_gone or abs(now - then) > _BLANK_LIMIT + self._chance:
            yield Drift(
                self._title, "blanks", then, now, f"{now:.1%} of it is {what}, and {then:.1%} was"
            )

    def _ratio_differs(self, then: float, now: float) -> bool:
        """Returns whether two mean counts differ by a factor that the counts are large enough to show."""
        low, high = sorted((then, now))
        return high > _RATIO_LIMIT * low and high - low > 4 * math.sqrt(
            (high + low) / self._samples
        )
