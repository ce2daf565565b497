"""A piece of a log is a file, or some row groups of one. Each is converted apart from all others."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from densedemo.data.converters import kept
from densedemo.data.converters.findings import Findings
from densedemo.data.format.segments import Segment
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.data.sources.chunk import Chunk
from densedemo.data.sources.source import ANY_ROWS, Source
from densedemo.data.sources.where import Condition, Filter
from densedemo.errors import DenseDemoError
from densedemo.files import writing

_PIECE_VALUES = 1 << 22  # at least, where a file has more than one piece
# A blank vector takes no room in the log, and its whole length in a chunk.
_FLOATS_AT_ONCE = 1 << 22

# It is called for each chunk, with the bytes read since the last.
Progress = Callable[[int], object]


class Parser(NamedTuple):
    """How the chunks of one file become samples, and the columns that this needs."""

    parse: Callable[[Chunk, Findings], Samples]
    columns: Collection[int | None]


@dataclass(frozen=True)
class Piece:
    """Some rows of a file, with all that is needed to convert them, also in another process.

    Attributes:
        tested: the column of each of the filter's conditions.
        span: its row groups, or None for the whole file.
        kept_columns: those that `kept.py` puts in the place of an id column.
    """

    source: Source
    parser: Parser
    filter: Filter
    tested: Mapping[Condition, int]
    id_column: int | None
    skip_bad_rows: bool
    span: range | None = None
    kept_columns: tuple[int, ...] = ()

    @property
    def columns(self) -> list[int]:
        used = [*self.parser.columns, *self.tested.values(), self.id_column, *self.kept_columns]
        return [column for column in used if column is not None]

    def divided(self, findings: Findings) -> list["Piece"]:
        """Returns a whole file's pieces, without the row groups that its statistics rule out."""
        sizes = self.source.group_sizes(self.columns)
        if sizes is None:
            return [self]
        verdicts = {
            condition: condition.verdicts_between(*bounds)
            for condition, column in self.tested.items()
            if (bounds := self.source.bounds(column))
        }
        findings.failed |= self.filter.failed(verdicts)
        spans: list[range] = []
        values = 0
        for group in np.flatnonzero(~self.filter.leaves_out(verdicts, len(sizes))).tolist():
            if not spans or spans[-1].stop != group or values >= _PIECE_VALUES:
                spans.append(range(group, group))
                values = 0
            spans[-1] = range(spans[-1].start, group + 1)
            values += sizes[group]
        return [replace(self, span=span) for span in spans]

    def rows(self, findings: Findings, progress: Progress, floats: int = 0) -> Iterator[Samples]:
        """Yields the good rows, each of which has so many `floats`, and notes what they show."""
        most_rows, done = _FLOATS_AT_ONCE // floats if floats else ANY_ROWS, 0
        for chunk, position in self.source.chunks(self.columns, self.span, most_rows):
            if len(chunk):
                findings.failed |= self.filter.apply(chunk, self.tested)
                chunk.expect_text()
                samples = self.parser.parse(chunk, findings)
                if self.kept_columns:
                    samples["ids"] = kept.join(chunk, self.kept_columns)
                elif self.id_column is not None:
                    samples["ids"] = chunk.utf8(self.id_column)
                good = chunk.good_rows()
                findings.good_rows += int(good.sum())
                yield samples if good.all() else {name: samples[name][good] for name in samples}
            self._note_bad_rows(chunk, findings)
            findings.ignored_rows += chunk.ignored_count()
            progress(position - done)
            done = position

    def spool(
        self, schema: Schema, path: Path, progress: Progress = lambda _: None
    ) -> tuple[Segment, Findings]:
        """Converts the rows into a new file."""
        if not path.parent.is_dir():
            raise DenseDemoError(
                f"a rank on another host cannot see {path.parent}. Put the output on a file system that "
                "all hosts share, or for an output in an object store, TMPDIR."
            )
        findings = Findings()
        with writing(path.parent):
            segment = Segment.spool(path, schema, self.rows(findings, progress, schema.floats))
        return segment, findings

    def _note_bad_rows(self, chunk: Chunk, findings: Findings) -> None:
        """Counts a chunk's bad rows, or stops at the first unless they are to be skipped."""
        if chunk.bad_count() and not findings.bad_rows:
            row, source = chunk.first_bad_row(), self.source
            findings.first_bad_row = f"{source.path}, {source.unit} {row.line}, {row.reason}."
            if not self.skip_bad_rows:
                raise DenseDemoError(
                    f"{findings.first_bad_row} Mend it, or pass --skip_bad_rows (`skip_bad_rows = true` "
                    "in a features file)."
                )
        findings.bad_rows += chunk.bad_count()
