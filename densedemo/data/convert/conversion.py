"""What every converter does: open the inputs, stream their good rows, and write the result."""

import argparse
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from densedemo import console
from densedemo.data.convert.chunk import Chunk
from densedemo.data.convert.layout import Expectation
from densedemo.data.convert.parquet import ParquetSource
from densedemo.data.convert.text import TextSource
from densedemo.data.paths import expand
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.data.writer import write_samples
from densedemo.errors import DenseDemoError
from densedemo.files import check_writable, refuse_overwrite, staged

Source = TextSource | ParquetSource


def add_buckets_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--buckets_per_slot",
        type=console.number(int, lambda n: 0 < n <= 2**32, "between 1 and 2^32"),
        metavar="N",
        help="fold each slot's ids into N keys, so that a fixed table can hold them",
    )


def with_buckets(schema: Schema, buckets: int | None) -> Schema:
    slots = range(schema.slots + schema.lists)
    return (
        schema.with_ranges([(s * buckets, (s + 1) * buckets) for s in slots]) if buckets else schema
    )


class Conversion:
    def __init__(self, args: argparse.Namespace, expected: Expectation) -> None:
        paths = expand(args.inputs)
        refuse_overwrite(args.output, paths)
        self.sources = [_open_source(path, expected) for path in paths]
        check_writable(args.output)
        self._output, self._skip_bad_rows = args.output, args.skip_bad_rows
        self._bad_rows, self._first_bad_row = 0, ""

    def rows(self, parsers: Sequence[Callable[[Chunk], Samples]]) -> Iterator[Samples]:
        """The good rows of all sources, each read by its own parser."""
        sizes = [os.path.getsize(source.path) for source in self.sources]
        done = good_rows = 0
        with console.progress(sum(sizes), "B", self._output) as bar:
            for source, size, parse in zip(self.sources, sizes, parsers, strict=True):
                for chunk, position in source.chunks():
                    if len(chunk):
                        samples, good = parse(chunk), chunk.good_rows()
                        good_rows += int(good.sum())
                        yield {name: column[good] for name, column in samples.items()}
                    self._note_bad_rows(source, chunk)
                    bar.update(done + position - bar.n)
                done += size
        if not good_rows:
            raise DenseDemoError(f"the input has no good row. {self._first_bad_row}".strip())

    def write(
        self,
        schema: Schema,
        chunks: Iterable[Samples],
        extras: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        with staged(self._output) as path:
            samples = write_samples(path, schema, chunks, extras=extras)
        if self._bad_rows:
            rows = f"{self._bad_rows:,} bad row{'s' * (self._bad_rows > 1)}"
            console.warn(f"Skipped {rows}. The first: {self._first_bad_row}")
        console.info(f"Wrote {samples:,} samples ({schema.describe()}) to {self._output}")

    def all_labelled(self, labelled: Sequence[bool]) -> bool:
        """Whether the sources have labels. They must agree."""
        if any(labelled) and not all(labelled):
            raise DenseDemoError(
                f"{self.sources[labelled.index(True)].path} has labels and "
                f"{self.sources[labelled.index(False)].path} has none. Convert them apart."
            )
        return labelled[0]

    def _note_bad_rows(self, source: Source, chunk: Chunk) -> None:
        if chunk.bad_count() and not self._bad_rows:
            row = chunk.first_bad_row()
            self._first_bad_row = f"{source.path}, {source.unit} {row.line}, {row.complaint}."
            if not self._skip_bad_rows:
                raise DenseDemoError(f"{self._first_bad_row} Mend it, or pass --skip_bad_rows.")
        self._bad_rows += chunk.bad_count()


def _open_source(path: str, expected: Expectation) -> Source:
    if not os.path.exists(path):
        raise DenseDemoError(f"{path} does not exist. Check the name.")
    if not os.path.isfile(path):
        raise DenseDemoError(f"{path} is a folder or a pipe. Name the files themselves, or a glob.")
    with open(path, "rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    source = ParquetSource(path) if is_parquet else TextSource(path, expected)
    if not source.width or not (source.header or source.sample):
        raise DenseDemoError(f"{path} is empty: it has no rows. Check the name, or copy it again.")
    return source
