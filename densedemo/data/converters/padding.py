"""Notices lists that were filled up to one length, whose filler would be learnt as an item."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array
from densedemo.data.sources.values import as_mask
from densedemo.errors import DenseDemoError

_USUAL_FILLERS = ("0", "-1", "<pad>", "<PAD>", "[pad]", "[PAD]", "pad", "PAD")
_OTHER_FILLERS = 4  # how many other values are followed
_FEWEST_ROWS = 10  # that can show a filler which is not a usual one
_ENOUGH_ROWS = 10_000  # to refuse a file before its end


@dataclass
class _Filler:
    """Where a value was seen in the lists that have other items too."""

    rows: int = 0
    repeated: int = 0  # the rows that begin or end with it twice or more
    is_among_items: bool = False
    counts: set[int] = field(default_factory=set)  # how often a row has it


class PaddingCheck:
    """Follows the values that repeat at an end of the lists of one column."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lengths: set[int] = set()  # enough of them to tell whether all lists are equally long
        self._fillers: dict[str, _Filler] = {}

    def see(self, items: pa.Array, lengths: Array, wanted: Array) -> None:
        """Takes a chunk's items. `lengths` cuts them into lists, of which only the `wanted` count."""
        wanted = wanted & (lengths > 0)
        ends, lengths = np.cumsum(lengths)[wanted], lengths[wanted]
        starts = ends - lengths
        self._lengths.update(np.unique(lengths)[:2].tolist())
        self._note_repeats(items, np.append(starts[lengths > 2], ends[lengths > 2] - 2))
        for value, filler in self._fillers.items():
            if len(self._lengths) > 1 and (filler.is_among_items or value not in _USUAL_FILLERS):
                continue
            before = np.append(0, np.cumsum(as_mask(pc.equal(items, value))))
            counts = before[ends] - before[starts]
            mixed = counts < lengths
            first, end, counts = starts[mixed], ends[mixed], counts[mixed]
            leads = before[first + counts] - before[first] == counts
            trails = before[end] - before[end - counts] == counts
            first, end = first[counts > 1], end[counts > 1]
            twice = (before[first + 2] - before[first] == 2) | (before[end] - before[end - 2] == 2)
            filler.rows += len(counts)
            filler.repeated += int(twice.sum())
            filler.is_among_items |= not (leads | trails).all()
            filler.counts.update(np.unique(counts)[:2].tolist())
        self.finish(_ENOUGH_ROWS)

    def finish(self, fewest_rows: int = 0) -> None:
        """Refuses the column if at least so many of its rows show that it is padded."""
        for value, filler in self._fillers.items():
            if filler.rows >= fewest_rows and self._is_padding(value, filler):
                raise DenseDemoError(
                    f"the lists of {self._name} look padded: {filler.repeated:,} of "
                    f"{filler.rows:,} begin or end with a run of {value!r}. Pass --padding "
                    f"{self._name}={value} to leave it out, or --padding {self._name}=none if it is "
                    "an item."
                )

    def _note_repeats(self, items: pa.Array, places: Array) -> None:
        """Begins to follow values that stand at one of these places and at the next."""
        values = items.take(places)
        repeats = pc.value_counts(values.filter(pc.equal(values, items.take(places + 1))))
        values = repeats.field("values")
        suspects = values.filter(pc.is_in(values, pa.array(_USUAL_FILLERS))).to_pylist()
        if len(values) and len(self._lengths) == 1 and len(self._fillers) < _OTHER_FILLERS:
            suspects.append(values[int(repeats.field("counts").to_numpy().argmax())].as_py())
        for value in suspects:
            self._fillers.setdefault(value, _Filler())

    def _is_padding(self, value: str, filler: _Filler) -> bool:
        """Returns whether a value is padding. A frequent item also stands among others, in lists of any
        length.
        """
        signs = [len(self._lengths) == 1, not filler.is_among_items]
        is_frequent = 2 * filler.repeated >= filler.rows
        if value in _USUAL_FILLERS:
            return filler.repeated > 0 and sum([*signs, is_frequent]) >= 2
        return all(signs) and is_frequent and filler.rows >= _FEWEST_ROWS and len(filler.counts) > 1
