"""What every converter does: open the inputs, stream their good rows, and write the result."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from densedemo import console
from densedemo.arrays import Array
from densedemo.data.format.header import Header
from densedemo.data.format.writer import check_data_output, write_samples
from densedemo.data.paths import expand
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.data.sources import where
from densedemo.data.sources.chunk import Chunk
from densedemo.data.sources.layout import Hints
from densedemo.data.sources.opening import open_source
from densedemo.data.sources.source import Source
from densedemo.errors import DenseDemoError
from densedemo.files import check_writable, refuse_overwrite, staged


@dataclass(frozen=True)
class Options:
    """What all converters take."""

    inputs: Sequence[str]  # files or globs
    output: str
    skip_bad_rows: bool = False
    id_column: str | None = None  # by name or number
    buckets: int | None = None  # fold each slot's ids into this many keys
    encoding: str | None = None  # of text; None is UTF-8
    where: Sequence[str] = ()  # conditions that a row must meet
    # For some of the files: the conditions of rows that are evaluated on, and so left out.
    held_out: Mapping[str, Sequence[str]] = field(default_factory=dict)


class Conversion:
    """One run of a converter. Making it opens the inputs, and checks that the output can be written."""

    def __init__(self, options: Options, hints: Hints) -> None:
        paths = expand(options.inputs)
        refuse_overwrite(options.output, paths)
        check_data_output(options.output)
        self._options = options
        self._filter = where.Filter(options.where, "where")
        self.sources = [open_source(path, hints, options.encoding) for path in paths]
        tested = [condition.column for condition in self._filter.conditions]
        self._held_out: dict[Source, where.Filter] = {}
        self._tested: dict[Source, list[int]] = {}
        for source in self.sources:
            source.check_numbers_are_clear(
                hints.picking([*tested, options.id_column or ""]).numbers
            )
            held_out = where.Filter(options.held_out.get(source.path, ()), "eval_where")
            self._held_out[source] = held_out
            self._tested[source] = [
                *(self._filter.columns(source) | held_out.columns(source)).values()
            ]
        self._id_columns: dict[Source, int] = {}
        if name := (options.id_column or "").strip():
            self._id_columns = {s: s.find_column("id_column", name) for s in self.sources}
        check_writable(options.output)
        self._bad_rows = self._ignored_rows = 0
        self._first_bad_row = ""

    def rows(
        self,
        parsers: Sequence[Callable[[Chunk], Samples]],
        columns: Sequence[Collection[int | None]],
    ) -> Iterator[Samples]:
        """Yields the good rows of all sources, each read by its own parser, which needs those columns."""
        sizes = [os.path.getsize(source.path) for source in self.sources]
        done = good_rows = 0
        with console.progress(sum(sizes), "B", self._options.output) as bar:
            for source, size, parse, needed in zip(
                self.sources, sizes, parsers, columns, strict=True
            ):
                used = [*needed, *self._tested[source], self._id_columns.get(source)]
                for chunk, position in source.chunks([i for i in used if i is not None]):
                    if len(chunk):
                        self._held_out[source].leave_out_matches(source, chunk)
                        self._filter.apply(source, chunk)
                        chunk.expect_text()
                        samples, good = parse(chunk), chunk.good_rows()
                        if self._id_columns:
                            samples["ids"] = chunk.utf8(self._id_columns[source])
                        good_rows += int(good.sum())
                        yield {name: column[good] for name, column in samples.items()}
                    self._note_bad_rows(source, chunk)
                    self._ignored_rows += chunk.ignored_count()
                    bar.update(done + position - bar.n)
                done += size
        if not good_rows:
            row = "row outside --eval_where" if self._options.held_out else "row"
            if conditions := self._filter.conditions:
                row += f" with {' and '.join(map(str, conditions))}"
            raise DenseDemoError(f"the input has no good {row}. {self._first_bad_row}".strip())

    def write(
        self,
        schema: Schema,
        chunks: Iterable[Samples],
        key_versions: Callable[[], Collection[int]] | None = None,
        extras: Mapping[str, Array] | None = None,
    ) -> Header:
        """Writes the output, warns of the rows that were left out, and returns the header.

        The schema gains its key ranges and its id column. `key_versions` is asked once all rows are
        read.
        """
        ranges = [f.rule.key_range for f in schema.features if f.rule and f.rule.key_range]
        if len(ranges) == len(schema.features):
            schema = schema.with_ranges(ranges)
        if self._id_columns:
            header, column = self.sources[0].header, self._id_columns[self.sources[0]]
            schema = replace(schema, id_column=(header and header[column]) or "id")

        def final_schema() -> Schema:
            return schema.with_key_versions(key_versions()) if key_versions else schema

        with staged(self._options.output) as path:
            written = write_samples(path, schema, chunks, extras=extras, final_schema=final_schema)
        for warning in self._filter.warnings():
            console.warn(warning)
        if self._ignored_rows:
            rows = _count(self._ignored_rows, "row")
            console.warn(f"Left out {rows} of blanks alone, or of the header's names.")
        if self._bad_rows:
            rows = _count(self._bad_rows, "bad row")
            console.warn(f"Skipped {rows}. The first: {self._first_bad_row}")
        return written

    def _note_bad_rows(self, source: Source, chunk: Chunk) -> None:
        """Counts a chunk's bad rows, or stops at the first unless they are to be skipped."""
        if chunk.bad_count() and not self._bad_rows:
            row = chunk.first_bad_row()
            self._first_bad_row = f"{source.path}, {source.unit} {row.line}, {row.reason}."
            if not self._options.skip_bad_rows:
                raise DenseDemoError(f"{self._first_bad_row} Mend it, or pass --skip_bad_rows.")
        self._bad_rows += chunk.bad_count()


def all_labelled(sources: Sequence[Source], labelled: Sequence[bool]) -> bool:
    """Returns whether the sources have labels, and refuses them if only some have."""
    if any(labelled) and not all(labelled):
        raise DenseDemoError(
            f"{sources[labelled.index(True)].path} has labels and "
            f"{sources[labelled.index(False)].path} has none. Convert them apart."
        )
    return labelled[0]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}s" if number > 1 else f"{number} {noun}"
