"""Divides an evaluation's samples into slices, and into buckets for the jackknife.

A metric is computed from sums over cells, and a cell is one bucket of one slice. Slice 0 has all samples.
A user's samples share a bucket, so that to leave a bucket out is to leave whole users out.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from densedemo.arrays import Array
from densedemo.data.samples import slices
from densedemo.hashing import random_bits, salt
from densedemo.runtime import watchdog
from densedemo.runtime.group import ProcessGroup
from densedemo.training.metrics.columns import BLOCK, Column, sum_over

BUCKETS = 256
_SAMPLE_SIZE = 1 << 17


@dataclass(frozen=True)
class Slicing:
    """The slices of one column.

    Attributes:
        codes: for each of this process's samples, its place in `names`.
        order: those places as a report lists them.
    """

    column: str
    names: Sequence[str]
    codes: Column
    order: Sequence[int]


@dataclass(frozen=True)
class Estimate:
    """A metric's value in each slice.

    Attributes:
        without_bucket: `[slices, buckets]` values with one bucket left out.
        is_counted: which of those cells have a sample that the metric counts.
    """

    values: Array
    without_bucket: Array
    is_counted: Array


def estimates_of(metrics: Callable[[Array], dict[str, Array]], sums: Array) -> dict[str, Estimate]:
    """Returns the estimates of metrics that are functions of `[terms, slices, buckets]` sums."""
    totals = sums.sum(axis=-1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        whole, partial = metrics(totals), metrics(totals - sums)
    return {
        name: Estimate(whole[name][:, 0], partial[name], np.asarray(sums.any(axis=0)))
        for name in whole
    }


def ratio(numerator: Array, denominator: Array) -> Array:
    """Divides, with NaN where the denominator is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


class Cells:
    """The cells of this process's so many samples. Making it is a collective.

    Samples are numbered through the processes in turn, as a `Reader` shares them out. So what goes by
    those numbers is the same on any number of workers.

    Args:
        groups: each sample's user. Without it, each sample counts as one.
        resampled: whether to have `BUCKETS` buckets, and not one.
    """

    def __init__(
        self,
        comm: ProcessGroup,
        count: int,
        groups: Column | None = None,
        slicings: Sequence[Slicing] = (),
        resampled: bool = False,
    ) -> None:
        self.comm, self.count, self.groups, self.slicings = comm, count, groups, slicings
        counts = comm.gather(lambda: count)
        self.total, self._first = sum(counts), sum(counts[: comm.process_index])
        *self.first_slices, slice_count = accumulate((len(s.names) for s in slicings), initial=1)
        self.shape = slice_count, BUCKETS if resampled else 1

    @property
    def fields(self) -> list[tuple[str, np.dtype, tuple[int, ...]]]:
        """The fields of a record that say in which cells a sample lies."""
        codes = np.min_scalar_type(self.shape[0])
        return [("bucket", np.dtype("u1"), ()), ("slices", codes, (len(self.slicings),))]

    def blocks(self) -> Iterator[slice]:
        for rows in slices(0, self.count, BLOCK):
            watchdog.progressed()
            yield rows

    def records(self, rows: slice, dtype: np.dtype | None = None) -> Array:
        """Returns a record for each of these samples, in which the `fields` are filled in."""
        records = np.zeros(rows.stop - rows.start, dtype or np.dtype(self.fields))
        if self.shape[1] > 1:
            units = self._numbers(rows) if self.groups is None else self.groups[rows]
            records["bucket"] = random_bits(units.view(np.uint64), salt("buckets")) % BUCKETS
        for i, (slicing, first) in enumerate(zip(self.slicings, self.first_slices, strict=True)):
            records["slices"][:, i] = first + slicing.codes[rows].astype(np.intp)
        return records

    def slices_of(self, records: Array) -> Iterator[Array]:
        """Yields each record's slice: first slice 0, and then that of each slicing."""
        yield np.zeros(len(records), records["slices"].dtype)
        yield from records["slices"].T

    def add(
        self, sums: Array, slice_numbers: Array, buckets: Array, terms: Sequence[Array]
    ) -> None:
        """Adds each term of some samples to `[terms, slices, buckets]` sums."""
        cells = slice_numbers.astype(np.intp) * self.shape[1] + buckets
        for i, term in enumerate(terms):
            sums[i] += np.bincount(cells, term, sums[i].size).reshape(self.shape)

    def sums(self, count: int, terms_of: Callable[[slice], Sequence[Array]]) -> Array:
        """A collective that returns the sums of so many terms. `terms_of` gives those of each block."""
        sums = np.zeros((count, *self.shape))
        for rows in self.blocks():
            records, terms = self.records(rows), terms_of(rows)
            for slice_numbers in self.slices_of(records):
                self.add(sums, slice_numbers, records["bucket"], terms)
        return sum_over(self.comm, sums)

    def sizes(self) -> Array:
        """A collective that returns the samples of each slice."""
        return self.sums(1, lambda rows: [np.ones(rows.stop - rows.start)])[0].sum(axis=1)

    def quantiles(self, column: Column, parts: int) -> Array:
        """A collective that returns distinct values which cut a column into up to so many equal parts.

        They are exact up to 262,143 samples, and beyond that come from a random sample of half as many.
        """
        if parts == 1:
            return column[:0]
        stride, drawn = np.uint64(max(1, self.total // _SAMPLE_SIZE)), [column[:0]]
        for rows in self.blocks():
            bits = random_bits(self._numbers(rows), salt("quantiles"))
            drawn.append(column[rows][bits % stride == 0])
        values = np.sort(np.concatenate(self.comm.gather_arrays(np.concatenate(drawn))))
        values = values[~np.isnan(values)]
        return np.unique(
            values[len(values) * np.arange(1, parts) // parts] if len(values) else values
        )

    def _numbers(self, rows: slice) -> Array:
        return np.arange(self._first + rows.start, self._first + rows.stop, dtype=np.uint64)
