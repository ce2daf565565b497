"""Slices samples by a column: by its most frequent values, or by the quantiles of a number."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array, Nest
from densedemo.data.converters import fingerprint
from densedemo.data.samples import Bags
from densedemo.data.sources.chunk import NUMBER, is_missing, quoted
from densedemo.data.sources.values import matches, select
from densedemo.data.texts import as_bags, as_texts
from densedemo.errors import DenseDemoError, SharedError
from densedemo.training.analysis.data import ColumnReader
from densedemo.training.metrics.cells import Cells, Slicing
from densedemo.training.metrics.columns import Column, part_count, partitioned

QUANTILES = 10
_KINDS = ("values", "quantiles", "unseen")
_COUNT = np.dtype([("hash", "i8"), ("count", "i8")])
_BLANK, _OTHER = "(blank)", "(other)"


@dataclass(frozen=True)
class SliceBy:
    """What a user has asked to slice by: `[KIND:]COLUMN`."""

    text: str
    kind: str | None
    column: str

    @classmethod
    def parse(cls, text: str) -> "SliceBy":
        kind, colon, column = text.partition(":")
        asked = (
            cls(text, kind, column.strip())
            if colon and kind in _KINDS
            else cls(text, None, text.strip())
        )
        if not asked.column:
            raise DenseDemoError(f"slice_by needs the name of a column, and has {text!r}.")
        return asked


def columns_to_keep(slice_by: Sequence[SliceBy]) -> list[str]:
    """Returns the columns of a log that these slices need."""
    return sorted({asked.column for asked in slice_by if asked.kind != "unseen"})


class ValueSlicer:
    """Keeps a column's text during the pass, since only all of it shows which slices there are."""

    def __init__(self, asked: SliceBy, reader: ColumnReader, max_slices: int) -> None:
        self._asked, self._reader, self._max_slices = asked, reader, max_slices
        self._bytes, self._lengths = Column(np.uint8), Column(np.uint32)

    def see(self, samples: Nest) -> None:
        texts = as_bags(self._reader.read(samples))
        self._bytes.append(texts.keys)
        self._lengths.append(texts.lengths)

    def finish(self, cells: Cells) -> Slicing:
        """A collective that returns the slices."""
        kind, others, has_fraction = self._asked.kind, list[str](), False

        def counts() -> Iterator[tuple[Array, Array]]:
            nonlocal has_fraction
            for block in self._blocks(cells):
                counted = np.zeros(len(block.dictionary), _COUNT)
                counted["hash"] = fingerprint.of_texts(block.dictionary)
                counted["count"] = np.bincount(block.indices, minlength=len(counted))
                if not others and kind != "values":
                    present = select(block.dictionary, ~is_missing(block.dictionary))
                    others.extend(
                        select(present, ~matches(present, f"{NUMBER}|^-?inf$"))[:1].to_pylist()
                    )
                    has_fraction |= bool(matches(present, r"\.|[eE]-").any())
                yield counted, counted["hash"] % parts

        parts = part_count(cells.comm, cells.total)
        largest, distinct = np.zeros(0, _COUNT), 0
        for part in partitioned(cells.comm, counts(), _COUNT, parts):
            hashes, places = np.unique(part["hash"], return_inverse=True)
            summed = np.zeros(len(hashes), _COUNT)
            summed["hash"], summed["count"] = hashes, np.bincount(places, part["count"])
            largest, distinct = self._largest([largest, summed]), distinct + len(summed)
        largest = self._largest(cells.comm.gather_arrays(largest))
        found = cells.comm.gather(lambda: (distinct, others, has_fraction))
        no_numbers = [text for _, texts, _ in found for text in texts]
        is_number = self._reader.is_number or any(fraction for _, _, fraction in found)
        if kind == "quantiles" and no_numbers:
            raise SharedError(
                f"{self._asked.text} needs numbers, and the column has {quoted(no_numbers[0])}."
            )
        has_many = sum(count for count, _, _ in found) > min(QUANTILES, self._max_slices)
        if kind == "quantiles" or (kind is None and is_number and has_many and not no_numbers):
            return self._by_quantiles(cells)
        return self._by_values(cells, np.sort(largest["hash"]))

    def _blocks(self, cells: Cells) -> Iterator[pa.DictionaryArray]:
        end = 0
        for rows in cells.blocks():
            lengths = self._lengths[rows]
            start, end = end, end + int(lengths.sum())
            yield as_texts(Bags(self._bytes[start:end], lengths)).dictionary_encode()

    def _largest(self, parts: Sequence[Array]) -> Array:
        """Returns the largest counts. Among equal ones the hash decides, which no worker count changes."""
        counts = np.concatenate(parts)
        return counts[np.lexsort((counts["hash"], -counts["count"]))[: self._max_slices]]

    def _by_values(self, cells: Cells, hashes: Array) -> Slicing:
        codes, texts = Column(np.min_scalar_type(len(hashes))), dict[int, str]()
        for block in self._blocks(cells):
            own = fingerprint.of_texts(block.dictionary)
            is_large = np.isin(own, hashes)
            places = np.where(is_large, np.searchsorted(hashes, own), len(hashes))
            texts |= zip(
                places[is_large].tolist(),
                select(block.dictionary, is_large).to_pylist(),
                strict=True,
            )
            codes.append(places[block.indices.to_numpy()])
        texts = dict(
            pair for pairs in cells.comm.gather(lambda: list(texts.items())) for pair in pairs
        )
        values = [texts[place] for place in range(len(hashes))]
        names = [*(value or _unused(_BLANK, values) for value in values), _unused(_OTHER, values)]
        return Slicing(self._asked.text, names, codes, [*_in_order(values), len(values)])

    def _by_quantiles(self, cells: Cells) -> Slicing:
        numbers, lowest = Column(np.float64), np.inf
        for block in self._blocks(cells):
            texts = block.dictionary
            parsed = pc.if_else(is_missing(texts), None, texts).cast(pa.float64()).to_numpy(False)
            numbers.append(parsed[block.indices.to_numpy()])
            lowest = float(np.nanmin(parsed, initial=lowest))
        edges = cells.quantiles(numbers, min(QUANTILES, self._max_slices))
        lowest = min(cells.comm.gather(lambda: lowest))
        edges, codes = edges[(lowest < edges) & (edges < np.inf)], Column(np.uint8)
        for rows in cells.blocks():
            block = numbers[rows]
            codes.append(
                np.where(np.isnan(block), len(edges) + 1, np.searchsorted(edges, block, "right"))
            )
        bounds = pairwise(
            repr(edge).removesuffix(".0") for edge in (lowest, *edges.tolist(), np.inf)
        )
        names = [*(f"[{low}, {high})" for low, high in bounds), _BLANK]
        return Slicing(self._asked.text, names, codes, range(len(names)))


def _unused(name: str, values: Sequence[str]) -> str:
    """Returns a name for a slice that no value of the log has."""
    return _unused(f"({name})", values) if name in values else name


def _in_order(values: Sequence[str]) -> list[int]:
    """Returns the values' places: numbers by size, then other text, and the blank last."""
    are_numbers = matches(pa.array(values, pa.string()), NUMBER)

    def rank(i: int) -> tuple[bool, bool, float, str]:
        return (
            not values[i],
            not are_numbers[i],
            float(values[i]) if are_numbers[i] else 0,
            values[i],
        )

    return sorted(range(len(values)), key=rank)
