"""Refuses histories that a model would read wrongly without noticing.

A history is a list that shares its table with a single key, which is the candidate.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array
from densedemo.data.converters.keys import hashed_keys
from densedemo.data.converters.lists import Lists
from densedemo.data.features import Feature, Hashed
from densedemo.data.sources.chunk import Chunk, quoted
from densedemo.data.sources.values import has_punctuation, select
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


@dataclass
class AlignmentCheck:
    """Follows two histories, such as of items and of their categories.

    They may have nothing to do with each other, so only the whole log shows whether they pair up.
    """

    names: tuple[str, str]
    rows: int = 0
    alike: int = 0
    misaligned: int = 0
    has_equal_places: bool = True
    is_stored_alike: bool = True
    example: str = ""

    def see(
        self,
        chunk: Chunk,
        features: tuple[Feature, Feature],
        columns: Mapping[str, int],
        lists: Mapping[str, Lists],
    ) -> None:
        """Takes a chunk, with the columns and the lists of all features by name."""
        first, second = features
        self.has_equal_places &= first.padding is None and second.padding is None
        ours, theirs, good = lists[first.name], lists[second.name], chunk.good_rows()
        same_length = first.stored_lengths(ours.lengths) == second.stored_lengths(theirs.lengths)
        self.is_stored_alike &= bool(same_length[good].all())
        good &= (ours.places > 0) & (theirs.places > 0)
        equal_places = ours.places == theirs.places
        self.has_equal_places &= bool(equal_places[good].all())
        self.rows += int(good.sum())
        self.alike += int((equal_places | (ours.lengths == theirs.lengths))[good].sum())
        wrong = misaligned(ours, theirs) & good
        if wrong.any() and not self.misaligned:
            cells = (chunk.cell(columns[name], int(wrong.argmax())) for name in self.names)
            self.example = " beside ".join(map(quoted, cells))
        self.misaligned += int(wrong.sum())

    def merge(self, later: "AlignmentCheck") -> None:
        self.rows += later.rows
        self.alike += later.alike
        self.misaligned += later.misaligned
        self.has_equal_places &= later.has_equal_places
        self.is_stored_alike &= later.is_stored_alike
        self.example = self.example or later.example

    def finish(self) -> None:
        """Refuses histories that pair up in most rows and not in some.

        Lists of unequal stored lengths may pass, because a model that pairs them stops at the first
        such row.
        """
        would_pass = self.is_stored_alike and 2 * self.alike > self.rows
        if self.misaligned and (self.has_equal_places or would_pass):
            first, second = self.names
            raise DenseDemoError(
                f"{first} and {second} are histories that go item by item, but in "
                f"{self.misaligned:,} of {self.rows:,} rows one has a gap where the other has an "
                f"item, as in {self.example}. The items after it would be paired wrongly. Fill each "
                "gap with a value such as `unknown`, or drop that place from both lists."
            )


@dataclass
class MeetingCheck:
    """Follows a history and its candidates until they have an id in common.

    Attributes:
        examples, hashes, counts: each has an entry for the history's items, and one for the candidates.
            The hashes are the bytes of sorted int64s.
        complaint: the refusal that the first rows with both have called for, if any.
    """

    history: str
    candidates: list[str]
    has_labels: bool
    has_met: bool = False
    examples: list[str] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=lambda: [b"", b""])
    counts: list[int] = field(default_factory=lambda: [0, 0])
    complaint: str = ""

    def see(self, chunk: Chunk, history: Lists, candidates: Sequence[pa.DictionaryArray]) -> None:
        if self.has_met:
            return
        good = chunk.good_rows()
        values = pa.concat_arrays([select(each, good).dictionary_decode() for each in candidates])
        items = select(history.items, np.repeat(good, history.lengths))
        values = values.filter(pc.not_equal(values, ""))
        distinct = items.dictionary.take(pc.unique(items.indices)), pc.unique(values)
        if all(map(len, distinct)) and not self.examples:
            self.examples = [ids[0].as_py() for ids in distinct]
            self.complaint = self._complaint_about_attachments(*distinct)
        self._add([hashed_keys(ids, Hashed("")) for ids in distinct], [len(items), len(values)])

    def merge(self, later: "MeetingCheck") -> None:
        if not self.examples:
            self.examples, self.complaint = later.examples, later.complaint
        self.has_met |= later.has_met
        self._add([np.frombuffer(hashes, np.int64) for hashes in later.hashes], later.counts)

    def _add(self, hashes: Sequence[Array], counts: Sequence[int]) -> None:
        self.counts = [sum(pair) for pair in zip(self.counts, counts, strict=True)]
        pairs = zip(self.hashes, hashes, strict=True)
        if not self.has_met:
            kept = [
                np.union1d(np.frombuffer(old, np.int64), new)[:_KEPT_KEYS] for old, new in pairs
            ]
            self.has_met = bool(np.isin(kept[0], kept[1], assume_unique=True).any())
            self.hashes = [side.tobytes() for side in kept]
        if self.has_met:
            self.hashes = [b"", b""]

    def finish(self) -> None:
        """Refuses a history that never held a candidate.

        A few rows may miss each other by chance, and rows to score by design, so those pass.
        """
        if self.complaint:
            raise DenseDemoError(self.complaint)
        if self.has_met or not (self.has_labels and self.examples):
            return
        rows = self.counts[1]
        repeat = all(2 * (len(k) // 8) <= n for k, n in zip(self.hashes, self.counts, strict=True))
        if rows >= (_FEWEST_ROWS if repeat else _ENOUGH_ROWS):
            item, candidate = map(quoted, self.examples)
            finding = f"none of its items, such as {item}, is ever a candidate, such as {candidate}"
            cure = "Write the ids alike in both, or name the --list_separator"
            raise DenseDemoError(self._message(finding, cure))

    def _complaint_about_attachments(self, items: pa.Array, candidates: pa.Array) -> str:
        """Returns the refusal of items that are a candidate and more, as under an unknown separator.

        The histories of one item would then meet their candidates, and hide that the others never
        do.
        """
        strangers = items.filter(pc.invert(pc.is_in(items, candidates)))[:_INSPECTED_IDS]
        if 2 * has_punctuation(strangers).sum() <= len(strangers):
            return ""
        known = set(candidates.to_pylist())
        characters = re.escape("".join(set("".join(known))))
        foreign = re.compile(rf"(?![{characters}])[\W_]")
        marked = [mark for item in strangers.to_pylist() if (mark := foreign.search(item))]
        if 2 * len(marked) <= len(strangers):
            return ""
        for mark in marked:
            if (start := mark.string[: mark.start()]) in known:
                return self._message(
                    f"it has items such as {quoted(mark.string)} where a candidate is {quoted(start)}",
                    f"If {mark[0]!r} parts the items, name it with --list_separator; or else write "
                    "the ids alone",
                )
        return ""

    def _message(self, finding: str, cure: str) -> str:
        return (
            f"{self.history} shares its table with {' and '.join(self.candidates)}, but {finding}. {cure}. "
            f"If the ids are meant to differ, as in a test on new items, pass --disjoint {self.history}."
        )
