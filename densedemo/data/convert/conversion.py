"""What every converter does: open the inputs, stream their good rows, and write the result."""

import argparse
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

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


def add_key_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--id_column",
        metavar="COL",
        help="a column, by name or number, for `predict` to carry through",
    )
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
        self._id_column: str | None = (getattr(args, "id_column", None) or "").strip() or None
        self.sources = [_open_source(path, expected) for path in paths]
        wanted = self._id_column
        self._id_places = [
            find_column(s, "id_column", wanted) if wanted else None for s in self.sources
        ]
        check_writable(args.output)
        self._output, self._skip_bad_rows = args.output, args.skip_bad_rows
        self._bad_rows, self._first_bad_row = 0, ""

    def rows(self, parsers: Sequence[Callable[[Chunk], Samples]]) -> Iterator[Samples]:
        """The good rows of all sources, each read by its own parser."""
        sizes = [os.path.getsize(source.path) for source in self.sources]
        done = good_rows = 0
        with console.progress(sum(sizes), "B", self._output) as bar:
            inputs = zip(self.sources, sizes, parsers, self._id_places, strict=True)
            for source, size, parse, id_place in inputs:
                for chunk, position in source.chunks():
                    if len(chunk):
                        samples, good = parse(chunk), chunk.good_rows()
                        if id_place is not None:
                            samples["ids"] = chunk.utf8(id_place)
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
        if (place := self._id_places[0]) is not None:
            header = self.sources[0].header
            schema = replace(schema, id_column=(header and header[place]) or "id")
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


def find_column(source: Source, role: str, name: str) -> int:
    header = source.header or []
    matches = [i for i, cell in enumerate(header) if cell == name]
    matches = matches or [i for i, cell in enumerate(header) if cell.lower() == name.lower()]
    if len(matches) > 1:
        numbers = " and ".join(str(i + 1) for i in matches)
        raise DenseDemoError(
            f"columns {numbers} of {source.path} are called {name!r}. Use a number."
        )
    if matches or (name.isdecimal() and 1 <= int(name) <= source.width):
        return matches[0] if matches else int(name) - 1
    if header:
        cure = f"Its columns are: {', '.join(header)}."
    else:
        cure = f"No header was found, so give numbers from 1 to {source.width}."
    cure += " For rows without labels, leave out --label." if role == "label" else ""
    raise DenseDemoError(f"{source.path} has no column {name!r} for --{role}. {cure}")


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
