"""Streams delimited text, plain or compressed, in chunks of whole records."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.csv

from densedemo.data.convert.chunk import BadRow, Chunk
from densedemo.data.convert.layout import DOUBLE_COLON, Hints, find_layout, records
from densedemo.data.header import MAGIC
from densedemo.errors import DenseDemoError

_CHUNK_CHARACTERS = 1 << 22
_SAMPLE_CHARACTERS = 1 << 20
_LONGEST_RECORD = 1 << 24
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_NOT_TEXT = {
    MAGIC: "is a densedemo data file already. Give it to a runner as it is",
    b"PK\x03\x04": "is a zip archive or a workbook. Unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it, or compress it with gzip",
}


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 are nearly always a spreadsheet's Windows-1252."""
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("densedemo-windows", _as_windows_text)


class TextSource:
    unit = "line"

    def __init__(self, path: str, hints: Hints) -> None:
        self.path = path
        with self._open() as (text, _):
            start = text.read(_SAMPLE_CHARACTERS)
        if "\0" in start[:1024]:
            raise DenseDemoError(f"{path} is neither text nor Parquet. Save it as CSV or Parquet.")
        if len(start) == _SAMPLE_CHARACTERS:
            start = start[: start.rfind("\n") + 1] or start
        self._layout = layout = find_layout(start, hints)
        self.width, self.header, self.sample = layout.width, layout.header, layout.sample
        self.delimiter = layout.delimiter
        # A quote opens a field only at the field's start; elsewhere it is a character.
        edge = re.escape(":" if layout.delimiter == DOUBLE_COLON else layout.delimiter)
        # One that spans lines must also close at the field's end, or it would swallow rows.
        quoted = rf'(?<![^\n{edge}])"(?:(?:[^"\n]++|"")*+"|(?:[^"]++|"")*+"(?=[\n{edge}]))'
        stray = rf'(?<=[^\n{edge}])"'
        self._whole_records = re.compile(rf'(?:(?:[^"\n]++|{quoted}|{stray})*+\n)*+')

    def chunks(self) -> Iterator[tuple[Chunk, int]]:
        """Each chunk, with the count of the file's bytes read so far."""
        with self._open() as (text, raw):
            line, rest = self._layout.lines_before_data, ""
            for _ in range(line):
                text.readline()
            while (more := text.read(_CHUNK_CHARACTERS)) or rest:
                rest += more or "\n"
                cut = self._end_of_records(rest)
                if cut:
                    block, rest = rest[:cut], rest[cut:]
                    yield self._chunk(block, line), raw.tell()
                    line += block.count("\n")
                elif not more or len(rest) > _LONGEST_RECORD:
                    raise DenseDemoError(
                        f"{self.path}, line {line + 1}: the row never ends; a quote is not closed. "
                        "Mend or remove the line."
                    )

    def _end_of_records(self, text: str) -> int:
        match = self._whole_records.match(text) if '"' in text else None
        return match.end() if match else text.rfind("\n") + 1

    def _chunk(self, block: str, lines_before: int) -> Chunk:
        malformed: list[BadRow] = []
        try:
            columns = self._parse_quickly(block)
        except pa.ArrowInvalid:  # some row has another width
            rows, _, malformed = self._parse_with_lines(block, lines_before)
            columns = [pa.array([row[i] for row in rows], pa.string()) for i in range(self.width)]
        return Chunk(
            columns,
            self.header,
            lambda: self._parse_with_lines(block, lines_before)[1],
            malformed,
            decimal_comma=self.delimiter == ";",
        )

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

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[str], IO[bytes]]]:
        """The text with every line end as a line feed, and the file beneath it."""
        try:
            with open(self.path, "rb") as raw:
                stream: Any = raw
                for magic, decompress in _DECOMPRESSORS.items():
                    if raw.peek(8).startswith(magic):
                        stream = decompress(raw)
                start = stream.peek(8)
                for magic, complaint in _NOT_TEXT.items():
                    if start.startswith(magic):
                        raise DenseDemoError(f"{self.path} {complaint}.")
                wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                encoding = ("utf-16", "strict") if wide else ("utf-8-sig", "densedemo-windows")
                with io.TextIOWrapper(stream, *encoding) as text:
                    yield text, raw
        except (EOFError, zlib.error, lzma.LZMAError, UnicodeError, OSError) as error:
            raise DenseDemoError(
                f"{self.path} is cut short or corrupt ({error}). Copy it again."
            ) from error
