"""Refuses histories that a model would read wrongly without noticing.

A history is a list that shares its table with a single key, which is the candidate.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.data.convert.chunk import Chunk, shown
from densedemo.data.convert.keys import KeyMaker, Salt
from densedemo.data.convert.lists import Lists
from densedemo.data.convert.spelling import NEWEST
from densedemo.data.convert.values import select
from densedemo.data.description import Feature
from densedemo.errors import DenseDemoError

_KEPT_KEYS = 1 << 20  # the smallest hashes, which are an even sample of more ids than that
_INSPECTED_IDS = 10_000
_FEWEST_ROWS = 20  # whose ids, if they repeat, should have met
_ENOUGH_ROWS = 10_000  # whose ids should have met in any case


def misaligned(ours: Lists, theirs: Lists) -> np.ndarray:
    """The rows in which the two lists' items no longer pair up once the gaps are left out."""
    rows, alike = ours.lengths != theirs.lengths, ours.places == theirs.places
    if not (ours.is_item.all() and theirs.is_item.all()):
        here, there = (each.is_item[np.repeat(alike, each.places)] for each in (ours, theirs))
        rows[np.repeat(np.flatnonzero(alike), ours.places[alike])[here != there]] = True
    return rows


class AlignmentCheck:
    """Follows two histories, such as of items and of their categories.

    They may have nothing to do with each other, so only the whole log shows whether they pair up.
    """

    def __init__(self, first: Feature, second: Feature) -> None:
        self.features = first, second
        self._rows = self._alike = self._misaligned = 0
        self._has_equal_places = first.padding is None and second.padding is None
        self._is_stored_alike, self._example = True, ""

    def see(self, chunk: Chunk, columns: list[int], lists: list[Lists]) -> None:
        (ours, theirs), good = lists, chunk.good_rows()
        stored = [f.stored_lengths(x.lengths) for f, x in zip(self.features, lists, strict=True)]
        self._is_stored_alike &= bool((stored[0] == stored[1])[good].all())
        good &= (ours.places > 0) & (theirs.places > 0)
        equal_places = ours.places == theirs.places
        self._has_equal_places &= bool(equal_places[good].all())
        self._rows += int(good.sum())
        self._alike += int((equal_places | (ours.lengths == theirs.lengths))[good].sum())
        wrong = misaligned(ours, theirs) & good
        if wrong.any() and not self._misaligned:
            cells = (chunk.as_written[column][int(wrong.argmax())].as_py() for column in columns)
            self._example = " beside ".join(map(shown, cells))
        self._misaligned += int(wrong.sum())

    def finish(self) -> None:
        """Lists of unequal stored lengths may pass, as a model that pairs them stops at those."""
        would_pass = self._is_stored_alike and 2 * self._alike > self._rows
        if self._misaligned and (self._has_equal_places or would_pass):
            first, second = (feature.name for feature in self.features)
            raise DenseDemoError(
                f"{first} and {second} are histories that go item by item, but in "
                f"{self._misaligned:,} of {self._rows:,} rows one has a gap where the other has an "
                f"item, as in {self._example}. The items after it would be paired wrongly. Fill each "
                "gap with a value such as `unknown`, or drop that place from both lists."
            )


class MeetingCheck:
    """Follows a history and its candidates until they have an id in common."""

    def __init__(self, history: Feature, candidates: list[Feature], has_labels: bool) -> None:
        self.history, self.candidates, self._has_labels = history, candidates, has_labels
        self._has_met, self._examples = False, list[str]()
        self._keys, self._counts = [np.zeros(0, np.int64)] * 2, [0, 0]  # of items, and candidates

    def see(self, chunk: Chunk, history: Lists, candidates: list[pa.Array]) -> None:
        if self._has_met:
            return
        good = chunk.good_rows()
        values = pa.concat_arrays([select(each, good) for each in candidates])
        sides = (
            select(history.items, np.repeat(good, history.lengths)),
            values.filter(pc.not_equal(values, "")),
        )
        distinct, hasher = [pc.unique(side) for side in sides], KeyMaker(NEWEST, None, None)
        for i, ids in enumerate(distinct):
            self._counts[i] += len(sides[i])
            self._keys[i] = np.union1d(self._keys[i], hasher.hash(ids, Salt("")))[:_KEPT_KEYS]
        if all(map(len, distinct)) and not self._examples:
            self._examples = [ids[0].as_py() for ids in distinct]
            self._check_items_are_single(*distinct)
        self._has_met = bool(np.isin(self._keys[0], self._keys[1], assume_unique=True).any())

    def finish(self) -> None:
        """A few rows may miss each other by chance, and rows to score by design."""
        if self._has_met or not (self._has_labels and self._examples):
            return
        rows = self._counts[1]
        repeat = all(2 * len(k) <= n for k, n in zip(self._keys, self._counts, strict=True))
        if rows >= (_FEWEST_ROWS if repeat else _ENOUGH_ROWS):
            item, candidate = map(shown, self._examples)
            raise self._error(
                f"none of its items, such as {item}, is ever a candidate, such as {candidate}",
                "Write the ids alike in both, or name the --list_separator",
            )

    def _check_items_are_single(self, items: pa.Array, candidates: pa.Array) -> None:
        """Under an unknown separator, the histories of one item meet and would hide the others."""
        known = set(candidates.to_pylist())
        characters = re.escape("".join(set("".join(known))))
        foreign = re.compile(rf"(?![{characters}])[\W_]")
        strangers = items.filter(pc.invert(pc.is_in(items, candidates)))[:_INSPECTED_IDS]
        marked = [found for item in strangers.to_pylist() if (found := foreign.search(item))]
        for found in marked if 2 * len(marked) > len(strangers) else ():
            if (start := found.string[: found.start()]) in known:
                raise self._error(
                    f"it has items such as {shown(found.string)} where a candidate is {shown(start)}",
                    f"If {found[0]!r} parts the items, name it with --list_separator; or else write "
                    "the ids alone",
                )

    def _error(self, finding: str, cure: str) -> DenseDemoError:
        name, candidates = self.history.name, " and ".join(each.name for each in self.candidates)
        return DenseDemoError(
            f"{name} shares its table with {candidates}, but {finding}. {cure}. If the ids are "
            f"meant to differ, as in a test on new items, pass --disjoint {name}."
        )
