"""Notices lists that were filled up to one length, whose filler would be learnt as an item."""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array
from densedemo.errors import DenseDemoError

_USUAL_FILLERS = ("0", "-1", "<pad>", "<PAD>", "[pad]", "[PAD]", "pad", "PAD")
_OTHER_FILLERS = 4  # how many other values are followed
_FEWEST_ROWS = 10  # that can show a filler which is not a usual one


@dataclass
class _Filler:
    """Where a value was seen in the lists that have other items too."""

    rows: int = 0
    repeated: int = 0  # the rows that begin or end with it twice or more
    is_among_items: bool = False
    counts: set[int] = field(default_factory=set)  # how often a row has it


@dataclass
class PaddingCheck:
    """Follows the values that repeat at an end of the lists of one column.

    Attributes:
        rows: how many lists it has seen.
        lengths: enough of theirs to tell whether all are equally long.
    """

    name: str
    rows: int = 0
    lengths: set[int] = field(default_factory=set)
    fillers: dict[str, _Filler] = field(default_factory=dict)

    def see(self, items: pa.DictionaryArray, lengths: Array, wanted: Array) -> None:
        """Takes a chunk's items. `lengths` cuts them into lists, of which only the `wanted` count."""
        wanted = wanted & (lengths > 0)
        ends, lengths = np.cumsum(lengths)[wanted], lengths[wanted]
        starts, codes = ends - lengths, items.indices.to_numpy()
        self.rows += len(lengths)
        self.lengths.update(_extremes(lengths))
        self._note_repeats(items, np.append(starts[lengths > 2], ends[lengths > 2] - 2))
        for value, filler in self.fillers.items():
            if len(self.lengths) > 1 and (filler.is_among_items or value not in _USUAL_FILLERS):
                continue
            before = np.append(0, np.cumsum(codes == pc.index(items.dictionary, value).as_py()))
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
            filler.counts.update(_extremes(counts))

    def merge(self, later: "PaddingCheck") -> None:
        """Adds later rows. Where a value was not followed in them, it has not repeated at an end."""
        for value, filler in self.fillers.items():
            more = later.fillers.get(value, _Filler(later.rows))
            filler.rows += more.rows
            filler.repeated += more.repeated
            filler.is_among_items |= more.is_among_items
            filler.counts |= more.counts
        for value in [value for value in later.fillers if value not in self.fillers]:
            if value in _USUAL_FILLERS or len(self.fillers) < _OTHER_FILLERS:
                self.fillers[value] = replace(
                    later.fillers[value], rows=self.rows + later.fillers[value].rows
                )
        self.rows += later.rows
        self.lengths |= later.lengths

    def finish(self) -> None:
        """Refuses the column if all its rows together show that it is padded."""
        for value, filler in self.fillers.items():
            if self._is_padding(value, filler):
                raise DenseDemoError(
                    f"the lists of {self.name} look padded: {filler.repeated:,} of "
                    f"{filler.rows:,} begin or end with a run of {value!r}. Pass --padding "
                    f"{self.name}={value} to leave it out, or --padding {self.name}=none if it is "
                    "an item."
                )

    def _note_repeats(self, items: pa.DictionaryArray, places: Array) -> None:
        """Begins to follow values that stand at one of these places and at the next."""
        codes = items.indices.to_numpy()
        repeats = pc.value_counts(
            items.dictionary.take(codes[places[codes[places] == codes[places + 1]]])
        )
        values = repeats.field("values")
        suspects = values.filter(pc.is_in(values, pa.array(_USUAL_FILLERS))).to_pylist()
        if len(values) and len(self.lengths) == 1 and len(self.fillers) < _OTHER_FILLERS:
            suspects.append(values[int(repeats.field("counts").to_numpy().argmax())].as_py())
        for value in suspects:
            self.fillers.setdefault(value, _Filler())

    def _is_padding(self, value: str, filler: _Filler) -> bool:
        """Returns whether a value is padding. A frequent item also stands among others, in lists of any
        length.
        """
        signs = [len(self.lengths) == 1, not filler.is_among_items]
        is_frequent = 2 * filler.repeated >= filler.rows
        if value in _USUAL_FILLERS:
            return filler.repeated > 0 and sum([*signs, is_frequent]) >= 2
        return all(signs) and is_frequent and filler.rows >= _FEWEST_ROWS and len(filler.counts) > 1


def _extremes(numbers: Array) -> list[int]:
    return [int(numbers.min()), int(numbers.max())] if len(numbers) else []
