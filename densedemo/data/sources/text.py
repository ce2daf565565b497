"""Streams delimited text, plain or compressed, in chunks of whole records."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from densedemo.data.normalization import LIST_SEPARATOR
from densedemo.data.sources.chunk import BadRow, Chunk, Dialect
from densedemo.data.sources.decoding import LONGEST_LINE, TextFile
from densedemo.data.sources.layout import (
    DOUBLE_COLON,
    HIVE,
    HIVE_ITEMS,
    MOST_COLUMNS,
    Hints,
    Layout,
    find_layout,
    records,
)
from densedemo.data.sources.listing import LogFile
from densedemo.data.sources.source import Source
from densedemo.data.sources.values import as_mask
from densedemo.errors import DenseDemoError

_CHUNK_CHARACTERS = 1 << 22
_SAMPLE_CHARACTERS = 1 << 20
_SHORT_ROW = 16  # characters
_HIVE_PAIRS = "\x03"  # parts a map's key from its value


class TextSource(Source):
    """A file of delimited text."""

    unit = "line"

    def __init__(self, file: LogFile, hints: Hints, encoding: str | None) -> None:
        super().__init__(file)
        self._text, self._hints = TextFile(file, encoding), hints
        path, layout = file.path, self._read_layout()
        self._sample: list[list[str]] | None = layout.sample
        self._lines_before_data, self.has_rows = layout.lines_before_data, bool(layout.sample)
        if layout.width > MOST_COLUMNS:
            raise DenseDemoError(
                f"{path} has more columns than the limit of {MOST_COLUMNS:,}. Put each row on a "
                "line of its own."
            )
        self.width, self.header = layout.width, layout.header or self._stated_header(layout)
        self.header_in_doubt = layout.header_in_doubt
        self.delimiter, self.title = layout.delimiter, layout.title
        self._dialect = Dialect(
            self._text.encoding,
            decimal_comma=layout.delimiter == ";",
            repeats_header=True,
            blank_rows=hints.blank_rows or layout.delimiter == HIVE,
            is_hive=layout.delimiter == HIVE,
        )
        # A quote opens a field only at the field's start; elsewhere it is a character.
        edge = re.escape(":" if layout.delimiter == DOUBLE_COLON else layout.delimiter)
        # One that spans lines must also close at the field's end, or it would swallow rows.
        quoted = rf'(?<![^\n{edge}])"(?:(?:[^"\n]++|"")*+"|(?:[^"]++|"")*+"(?=[\n{edge}]))'
        stray = rf'(?<=[^\n{edge}])"'
        self._whole_records = re.compile(rf'(?:(?:[^"\n]++|{quoted}|{stray})*+\n)*+')

    def release(self) -> None:
        self._sample = None

    def _read_layout(self) -> Layout:
        with closing(self._text.blocks(_SAMPLE_CHARACTERS)) as blocks:
            start, _ = next(blocks, ("", 0))
        return find_layout(start, self._hints)

    def _stated_header(self, layout: Layout) -> list[str] | None:
        """Returns the names that the user has given. An older part may lack the last columns."""
        names = list(self._hints.column_names)
        if not (names and layout.sample):
            return None
        if len(names) < layout.width or (len(names) > layout.width and not self.file.is_part):
            raise DenseDemoError(
                f"{self.path} has {layout.width} columns, and --column_names gives {len(names)} names. "
                "Name every column, in order."
            )
        return names[: layout.width]

    def _first_cells(self, column: int) -> list[str]:
        if self._sample is None:
            self._sample = self._read_layout().sample
        return [row[column] for row in self._sample]

    def _chunks(
        self, columns: Sequence[int], span: range | None, most_rows: int
    ) -> Iterator[tuple[Chunk, int]]:
        """Yields chunks of all columns, since the others show whether a row is blank or a header."""
        line, rest = 0, ""
        for more, position in self._text.blocks(min(_CHUNK_CHARACTERS, _SHORT_ROW * most_rows)):
            rest += more
            if (to_skip := self._lines_before_data - line) > 0:
                *skipped, rest = rest.split("\n", to_skip)
                line += len(skipped)
            if cut := self._end_of_records(rest):
                block, rest = rest[:cut], rest[cut:]
                yield self._chunk(block, line, columns), position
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
        match = self._whole_records.match(text) if '"' in text and self.delimiter != HIVE else None
        return match.end() if match else text.rfind("\n") + 1

    def _chunk(self, block: str, lines_before: int, used: Sequence[int]) -> Chunk:
        parse_slowly = partial(self._parse_with_lines, block, lines_before)
        malformed: list[BadRow] = []
        try:
            columns = self._parse_quickly(block)
        except pa.ArrowInvalid:  # some row has another width
            rows, _, malformed = parse_slowly()
            columns = [pa.array([row[i] for row in rows], pa.string()) for i in range(self.width)]
        of_hive = used if self.delimiter == HIVE else ()
        for i in of_hive:
            columns[i] = _from_hive(columns[i])
        chunk = Chunk(columns, self.names, lambda: parse_slowly()[1], malformed, self._dialect)
        for i in of_hive:
            has_pairs = as_mask(pc.match_substring(columns[i], _HIVE_PAIRS))
            chunk.reject(
                has_pairs, i, "a value or an array. Save a map or nested values as Parquet"
            )
        return chunk

    def _parse_quickly(self, block: str) -> list[pa.Array]:
        if self.delimiter == DOUBLE_COLON:
            block = block.replace("::", DOUBLE_COLON)
        data, names = block.encode(), [str(i) for i in range(self.width)]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(data) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char=self.delimiter != HIVE and '"',
                newlines_in_values=True,
            ),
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


def _from_hive(cells: pa.Array) -> pa.Array:
    """Returns Hive's nulls as blanks, and each array of several items as a list whose items are known."""
    cells = pc.if_else(pc.equal(cells, "\\N"), "", cells)
    if not pc.any(has_several := pc.match_substring(cells, HIVE_ITEMS)).as_py():
        return cells
    lists = pc.split_pattern(cells, HIVE_ITEMS)
    items = pc.if_else(pc.equal(lists.values, "\\N"), "", lists.values)
    joined = pc.binary_join(pa.ListArray.from_arrays(lists.offsets, items), LIST_SEPARATOR)
    return pc.if_else(has_several, pc.binary_join_element_wise("", joined, LIST_SEPARATOR), cells)
