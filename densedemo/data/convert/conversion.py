"""What every converter does: open the inputs, stream their good rows, and write the result."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from densedemo import console
from densedemo.data.convert.chunk import Chunk
from densedemo.data.convert.layout import Hints
from densedemo.data.convert.parquet import ParquetSource
from densedemo.data.convert.text import TextSource
from densedemo.data.header import Header
from densedemo.data.paths import expand
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.data.writer import write_samples
from densedemo.errors import DenseDemoError
from densedemo.files import check_writable, refuse_overwrite, staged

Source = TextSource | ParquetSource


@dataclass(frozen=True)
class Options:
    """What all converters take."""

    inputs: Sequence[str]  # files or globs
    output: str
    skip_bad_rows: bool = False
    id_column: str | None = None  # by name or number
    buckets: int | None = None  # fold each slot's ids into this many keys


class Conversion:
    def __init__(self, options: Options, hints: Hints) -> None:
        paths = expand(options.inputs)
        refuse_overwrite(options.output, paths)
        self._options, self.sources = options, [_open_source(path, hints) for path in paths]
        self._id_columns: dict[Source, int] = {}
        if name := (options.id_column or "").strip():
            self._id_columns = {s: find_column(s, "id_column", name) for s in self.sources}
        check_writable(options.output)
        self._bad_rows, self._first_bad_row = 0, ""

    def rows(self, parsers: Sequence[Callable[[Chunk], Samples]]) -> Iterator[Samples]:
        """The good rows of all sources, each read by its own parser."""
        sizes = [os.path.getsize(source.path) for source in self.sources]
        done = good_rows = 0
        with console.progress(sum(sizes), "B", self._options.output) as bar:
            for source, size, parse in zip(self.sources, sizes, parsers, strict=True):
                for chunk, position in source.chunks():
                    if len(chunk):
                        samples, good = parse(chunk), chunk.good_rows()
                        if self._id_columns:
                            samples["ids"] = chunk.utf8(self._id_columns[source])
                        good_rows += int(good.sum())
                        yield {name: column[good] for name, column in samples.items()}
                    self._note_bad_rows(source, chunk)
                    bar.update(done + position - bar.n)
                done += size
        if not good_rows:
            raise DenseDemoError(f"the input has no good row. {self._first_bad_row}".strip())

    def write(self, schema: Schema, chunks: Iterable[Samples], **extras: np.ndarray) -> Header:
        """Completes the schema from the options, and writes the output."""
        if buckets := self._options.buckets:
            slots = range(schema.slots + schema.lists)
            schema = schema.with_ranges([(s * buckets, (s + 1) * buckets) for s in slots])
        if self._id_columns:
            header, column = self.sources[0].header, self._id_columns[self.sources[0]]
            schema = replace(schema, id_column=(header and header[column]) or "id")
        with staged(self._options.output) as path:
            written = write_samples(path, schema, chunks, extras=extras)
        if self._bad_rows:
            rows = f"{self._bad_rows:,} bad row{'s' * (self._bad_rows > 1)}"
            console.warn(f"Skipped {rows}. The first: {self._first_bad_row}")
        return written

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
            self._first_bad_row = f"{source.path}, {source.unit} {row.line}, {row.reason}."
            if not self._options.skip_bad_rows:
                raise DenseDemoError(f"{self._first_bad_row} Mend it, or pass --skip_bad_rows.")
        self._bad_rows += chunk.bad_count()


def find_column(source: Source, flag: str, name: str) -> int:
    """The index of the column with this name, in any letter case, or this number from 1."""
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
        advice = f"Its columns are: {', '.join(header)}."
    else:
        advice = f"No header was found, so give numbers from 1 to {source.width}."
    advice += " For rows without labels, leave out --label." if flag == "label" else ""
    raise DenseDemoError(f"{source.path} has no column {name!r} for --{flag}. {advice}")


def _open_source(path: str, hints: Hints) -> Source:
    if not os.path.exists(path):
        raise DenseDemoError(f"{path} does not exist. Check the name.")
    if not os.path.isfile(path):
        raise DenseDemoError(f"{path} is a folder or a pipe. Name the files themselves, or a glob.")
    with open(path, "rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    source = ParquetSource(path) if is_parquet else TextSource(path, hints)
    if not source.width or not (source.header or source.sample):
        raise DenseDemoError(f"{path} is empty: it has no rows. Check the name, or copy it again.")
    return source
