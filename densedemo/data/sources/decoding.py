"""Turns a file's bytes into lines of text. It unpacks and decodes them, and refuses other formats."""

import codecs
import io
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import IO, cast

from xopen import xopen

from densedemo.data.format.header import MAGIC
from densedemo.data.sources.listing import LogFile
from densedemo.errors import DenseDemoError
from densedemo.object_stores.paths import reaching

LONGEST_LINE = 1 << 24  # characters
# A codec's own error tells no line. So it leaves a surrogate, which no text has, for bad bytes.
_MARK_BAD_BYTES = "densedemo.mark"
codecs.register_error(
    _MARK_BAD_BYTES, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end)
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_SAVE_AS = "Save its rows as CSV or Parquet"
_OTHER_FORMATS = {
    re.escape(MAGIC): "a densedemo data file already. Give it to a runner as it is",
    rb"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"(?s).{4}\0{4}.{4}\n": "a TFRecord file in a compression that TensorFlow lacks. Unpack it",
    rb"x[\x9c\xda]": "in Hadoop's deflate compression. Write it with GzipCodec instead",
    rb"Obj\x01": f"an Avro file. {_SAVE_AS}",
    rb"ARROW1\0": f"an Arrow or Feather file. {_SAVE_AS}",
    rb"PAR1\x15": "a Parquet file inside a compressed one. Unpack it",
    rb"(?s).{257}ustar[ \0]": "a tar archive. Unpack it",
    rb"""\[?\s*\{\s*"[^"]*"\s*:""": f"JSON. {_SAVE_AS}",
    rb"[-+0-9.,]+( qid:[0-9]+)?( +([0-9]+:){1,2}[-+0-9.eE]+)+ *(#|\r|\n|$)": (
        "in libsvm format. Save it as CSV, with the label in one column and the feature numbers "
        "in another, for --multi_valued"
    ),
}


def check_encoding(name: str) -> None:
    """Raises ValueError unless it names an encoding of text."""
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError(
            f"must be an encoding that Python knows, such as cp1250 or shift_jis, not {name!r}"
        ) from None


class TextFile:
    """A file of text, plain or compressed, in `encoding` or else in UTF-8. A byte-order mark is skipped."""

    def __init__(self, file: LogFile, encoding: str | None) -> None:
        path, self._file = file.path, file
        self.path, self.encoding = path, codecs.lookup(encoding or "utf-8").name
        with self._open() as (stream, _):
            start = stream.read(1024)
        for pattern, complaint in _OTHER_FORMATS.items():
            if re.match(pattern, start):
                raise DenseDemoError(f"{path} is {complaint}.")
        if b"\0" in start and not encoding:
            line = start.count(b"\n", 0, start.index(b"\0")) + 1
            raise DenseDemoError(
                f"{path}, line {line}: it is not UTF-8 text, Parquet, ORC or TFRecord. {_SAVE_AS}. If it is "
                "UTF-16, pass --encoding=utf-16, or without a byte-order mark --encoding=utf-16-le."
            )

    def blocks(self, characters: int) -> Generator[tuple[str, int], None, None]:
        """Yields blocks of whole lines, each with the count of the file's bytes read so far."""
        lines = 0
        try:
            with (
                self._open() as (stream, raw),
                io.TextIOWrapper(stream, self.encoding, _MARK_BAD_BYTES) as text,
            ):
                while block := text.read(characters):
                    block = block if lines else block.removeprefix("\ufeff")
                    block += "" if block.endswith("\n") else self._rest_of_line(text, block, lines)
                    if not block.isascii() and (bad := _SURROGATE.search(block)):
                        raise self._not_text(lines + block.count("\n", 0, bad.start()) + 1)
                    lines += block.count("\n")
                    yield block, raw.tell()
        except UnicodeError as error:  # UTF-16 that lacks its mark
            raise self._not_text(lines + 1) from error

    def _rest_of_line(self, text: IO[str], block: str, lines_before: int) -> str:
        room = LONGEST_LINE - len(block.rpartition("\n")[2])
        rest = text.readline(room + 1).removesuffix("\n")
        if len(rest) > room:
            line = lines_before + block.count("\n") + 1
            raise DenseDemoError(
                f"{self.path}, line {line}: it is longer than the limit of {LONGEST_LINE:,} "
                "characters. Put each row on a line of its own."
            )
        return rest + "\n"

    def _not_text(self, line: int) -> DenseDemoError:
        return DenseDemoError(
            f"{self.path}, line {line}: it is not {self.encoding} text. Name the file's encoding with "
            "--encoding, such as cp1252 (`encoding` in a features file), or save it as UTF-8."
        )

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """Yields the unpacked bytes, and the file beneath them."""
        # Given no name, xopen goes by the content: browsers unpack a .gz and keep its name.
        with self._file.open() as raw:
            try:
                with reaching(self.path), xopen(raw, "rb", threads=0) as stream:
                    yield stream, raw
            except (DenseDemoError, UnicodeError, MemoryError, BrokenPipeError):
                raise
            except Exception as error:  # each library that xopen may pick has its own
                raise DenseDemoError(
                    f"{self.path} is cut short or corrupt ({error}). Copy it again."
                ) from error
