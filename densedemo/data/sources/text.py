"""Streams delimited text, plain or compressed, in chunks of whole records."""

import re
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial

import pyarrow as pa
import pyarrow.csv

from densedemo.data.sources.chunk import BadRow, Chunk, Dialect
from densedemo.data.sources.decoding import LONGEST_LINE, TextFile
from densedemo.data.sources.layout import DOUBLE_COLON, MOST_COLUMNS, Hints, find_layout, records
from densedemo.data.sources.source import Source
from densedemo.errors import DenseDemoError

_CHUNK_CHARACTERS = 1 << 22
_SAMPLE_CHARACTERS = 1 << 20


class TextSource(Source):
    """A file of delimited text."""

    unit = "line"

    def __init__(self, path: str, hints: Hints, encoding: str | None) -> None:
        self.path, self._file = path, TextFile(path, encoding)
        with closing(self._file.blocks(_SAMPLE_CHARACTERS)) as blocks:
            start, _ = next(blocks, ("", 0))
        self._layout = layout = find_layout(start, hints)
        if layout.width > MOST_COLUMNS:
            raise DenseDemoError(
                f"{path} has more columns than the limit of {MOST_COLUMNS:,}. Put each row on a "
                "line of its own."
            )
        self.width, self.header = layout.width, layout.header
        self.header_in_doubt = layout.header_in_doubt
        self.delimiter, self.title = layout.delimiter, layout.title
        self._dialect = Dialect(
            self._file.encoding,
            decimal_comma=layout.delimiter == ";",
            repeats_header=True,
            blank_rows=hints.blank_rows,
        )
        # A quote opens a field only at the field's start; elsewhere it is a character.
        edge = re.escape(":" if layout.delimiter == DOUBLE_COLON else layout.delimiter)
        # One that spans lines must also close at the field's end, or it would swallow rows.
        quoted = rf'(?<![^\n{edge}])"(?:(?:[^"\n]++|"")*+"|(?:[^"]++|"")*+"(?=[\n{edge}]))'
        stray = rf'(?<=[^\n{edge}])"'
        self._whole_records = re.compile(rf'(?:(?:[^"\n]++|{quoted}|{stray})*+\n)*+')

    def first_cells(self, column: int) -> list[str]:
        return [row[column] for row in self._layout.sample]

    def chunks(self, columns: Collection[int]) -> Iterator[tuple[Chunk, int]]:
        """Yields chunks of all columns, since the others show whether a row is blank or a header."""
        line, rest = 0, ""
        for more, position in self._file.blocks(_CHUNK_CHARACTERS):
            rest += more
            if (to_skip := self._layout.lines_before_data - line) > 0:
                *skipped, rest = rest.split("\n", to_skip)
                line += len(skipped)
            if cut := self._end_of_records(rest):
                block, rest = rest[:cut], rest[cut:]
                yield self._chunk(block, line), position
                line += block.count("\n")
            elif len(rest) > LONGEST_LINE:
                break
        if rest:
            raise DenseDemoError(
                f"{self.path}, line {line + 1}: the row never ends; a quote is not closed. "
                "Mend or remove the line."
            )

    def _end_of_records(self, text: str) -> int:
        """Returns where the text's last whole record ends. A quoted cell may span lines."""
        match = self._whole_records.match(text) if '"' in text else None
        return match.end() if match else text.rfind("\n") + 1

    def _chunk(self, block: str, lines_before: int) -> Chunk:
        parse_slowly = partial(self._parse_with_lines, block, lines_before)
        malformed: list[BadRow] = []
        try:
            columns = self._parse_quickly(block)
        except pa.ArrowInvalid:  # some row has another width
            rows, _, malformed = parse_slowly()
            columns = [pa.array([row[i] for row in rows], pa.string()) for i in range(self.width)]
        return Chunk(columns, self.header, lambda: parse_slowly()[1], malformed, self._dialect)

    def _parse_quickly(self, block: str) -> list[pa.Array]:
        if self.delimiter == DOUBLE_COLON:
            block = block.replace("::", DOUBLE_COLON)
        data, names = block.encode(), [str(i) for i in range(self.width)]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(data) + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        return [column.combine_chunks() for column in table.columns]

    def _parse_with_lines(
        self, block: str, lines_before: int
    ) -> tuple[list[list[str]], list[int], list[BadRow]]:
        """Returns the rows of the right width, their line numbers, and the other rows. It is slow."""
        rows, lines, malformed = [], [], []
        for first, _, cells in records(block, self.delimiter):
            if len(cells) >= self.width and not "".join(cells[self.width :]).strip():
                rows.append(cells[: self.width])
                lines.append(lines_before + first)
            elif "".join(cells).strip():
                complaint = (
                    f"column {min(len(cells), self.width) + 1}: the row has {len(cells)} columns, "
                    f"not {self.width}"
                )
                malformed.append(BadRow(lines_before + first, complaint))
        return rows, lines, malformed
