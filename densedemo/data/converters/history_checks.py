"""Refuses histories that a model would read wrongly without noticing.

A history is a list that shares its table with a single key, which is the candidate.
"""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array
from densedemo.data.converters.keys import hashed_keys
from densedemo.data.converters.lists import Lists
from densedemo.data.features import Feature, Hashed
from densedemo.data.sources.chunk import Chunk, quoted
from densedemo.data.sources.values import select
from densedemo.errors import DenseDemoError

_KEPT_KEYS = 1 << 20  # the smallest hashes, which are an even sample of more ids than that
_INSPECTED_IDS = 10_000
_FEWEST_ROWS = 20  # whose ids, if they repeat, should have met
_ENOUGH_ROWS = 10_000  # whose ids should have met in any case


def misaligned(ours: Lists, theirs: Lists) -> Array:
    """Returns the rows in which the two lists' items no longer pair up once the gaps are left out."""
    rows = ours.lengths != theirs.lengths
    alike = ours.places == theirs.places
    if not (ours.is_item.all() and theirs.is_item.all()):
        here, there = (side.is_item[np.repeat(alike, side.places)] for side in (ours, theirs))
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
        self._is_stored_alike = True
        self._example = ""

    def see(self, chunk: Chunk, columns: Mapping[str, int], lists: Mapping[str, Lists]) -> None:
        """Takes a chunk, with the columns and the lists of all features by name."""
        first, second = self.features
        ours, theirs, good = lists[first.name], lists[second.name], chunk.good_rows()
        same_length = first.stored_lengths(ours.lengths) == second.stored_lengths(theirs.lengths)
        self._is_stored_alike &= bool(same_length[good].all())
        good &= (ours.places > 0) & (theirs.places > 0)
        equal_places = ours.places == theirs.places
        self._has_equal_places &= bool(equal_places[good].all())
        self._rows += int(good.sum())
        self._alike += int((equal_places | (ours.lengths == theirs.lengths))[good].sum())
        wrong = misaligned(ours, theirs) & good
        if wrong.any() and not self._misaligned:
            cells = (
                chunk.as_written[columns[f.name]][int(wrong.argmax())].as_py()
                for f in self.features
            )
            self._example = " beside ".join(map(quoted, cells))
        self._misaligned += int(wrong.sum())

    def finish(self) -> None:
        """Refuses histories that pair up in most rows and not in some.

        Lists of unequal stored lengths may pass, because a model that pairs them stops at the first
        such row.
        """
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
        self._has_met = False
        # Each of these has an entry for the history's items, and one for the candidates.
        self._examples: list[str] = []
        self._keys = [np.zeros(0, np.int64)] * 2
        self._counts = [0, 0]

    def see(
        self, chunk: Chunk, lists: Mapping[str, Lists], singles: Mapping[str, pa.Array]
    ) -> None:
        """Takes a chunk, with the lists and the single values of all features by name."""
        if self._has_met:
            return
        history, good = lists[self.history.name], chunk.good_rows()
        values = pa.concat_arrays([select(singles[f.name], good) for f in self.candidates])
        sides = (
            select(history.items, np.repeat(good, history.lengths)),
            values.filter(pc.not_equal(values, "")),
        )
        distinct = [pc.unique(side) for side in sides]
        for i, ids in enumerate(distinct):
            self._counts[i] += len(sides[i])
            self._keys[i] = np.union1d(self._keys[i], hashed_keys(ids, Hashed("")))[:_KEPT_KEYS]
        if all(map(len, distinct)) and not self._examples:
            self._examples = [ids[0].as_py() for ids in distinct]
            self._check_items_are_single(*distinct)
        self._has_met = bool(np.isin(self._keys[0], self._keys[1], assume_unique=True).any())

    def finish(self) -> None:
        """Refuses a history that never held a candidate.

        A few rows may miss each other by chance, and rows to score by design, so those pass.
        """
        if self._has_met or not (self._has_labels and self._examples):
            return
        rows = self._counts[1]
        repeat = all(2 * len(k) <= n for k, n in zip(self._keys, self._counts, strict=True))
        if rows >= (_FEWEST_ROWS if repeat else _ENOUGH_ROWS):
            item, candidate = map(quoted, self._examples)
            raise self._error(
                f"none of its items, such as {item}, is ever a candidate, such as {candidate}",
                "Write the ids alike in both, or name the --list_separator",
            )

    def _check_items_are_single(self, items: pa.Array, candidates: pa.Array) -> None:
        """Refuses items that are a candidate with more attached, as under an unknown separator.

        The histories of one item would then meet their candidates, and hide that the others never
        do.
        """
        known = set(candidates.to_pylist())
        characters = re.escape("".join(set("".join(known))))
        foreign = re.compile(rf"(?![{characters}])[\W_]")
        strangers = items.filter(pc.invert(pc.is_in(items, candidates)))[:_INSPECTED_IDS]
        marked = [mark for item in strangers.to_pylist() if (mark := foreign.search(item))]
        if 2 * len(marked) <= len(strangers):
            return
        for mark in marked:
            if (start := mark.string[: mark.start()]) in known:
                raise self._error(
                    f"it has items such as {quoted(mark.string)} where a candidate is {quoted(start)}",
                    f"If {mark[0]!r} parts the items, name it with --list_separator; or else write "
                    "the ids alone",
                )

    def _error(self, finding: str, cure: str) -> DenseDemoError:
        name, candidates = self.history.name, " and ".join(f.name for f in self.candidates)
        return DenseDemoError(
            f"{name} shares its table with {candidates}, but {finding}. {cure}. If the ids are "
            f"meant to differ, as in a test on new items, pass --disjoint {name}."
        )
