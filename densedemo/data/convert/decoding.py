"""From a file's bytes to lines of text: its compression, its encoding, and what is not text at all."""

import codecs
import io
import os
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import IO

import charset_normalizer
from charset_normalizer.utils import identify_sig_or_bom
from xopen import xopen

from densedemo import console
from densedemo.data.header import MAGIC
from densedemo.errors import DenseDemoError

LONGEST_LINE = 1 << 24  # characters
_BLOCK_CHARACTERS = 1 << 16
_SAMPLE_BYTES = 2600  # as many as charset-normalizer looks at
_CELL = re.compile('[^\0-\x1f,;"]+')
_ENCODINGS = ["cp1252", "cp1251", "cp932", "gb18030"]
_UNDECODED = re.compile("[\udc80-\udcff]")  # how the handler `surrogateescape` keeps a byte
_SAVE_AS = "Save its rows as CSV or Parquet"
_OTHER_FORMATS = {
    re.escape(MAGIC): "a densedemo data file already. Give it to a runner as it is",
    rb"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"(?s).{4}\0{4}.{4}\n": f"a TFRecord file. {_SAVE_AS}",  # a length, a checksum, an Example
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


class TextFile:
    """Plain or compressed. Without an `encoding`, charset-normalizer chooses one."""

    def __init__(self, path: str, encoding: str | None) -> None:
        self.path = path
        with self._open() as (stream, _):
            start = stream.read(1024)
        for pattern, complaint in _OTHER_FORMATS.items():
            if re.match(pattern, start):
                raise DenseDemoError(f"{path} is {complaint}.")
        marked, _ = identify_sig_or_bom(start)
        if b"\0" in start and not (encoding or marked):
            raise DenseDemoError(
                f"{path} is not text, Parquet or ORC. {_SAVE_AS}. If it is UTF-16 text, pass "
                "--encoding=utf-16-le."
            )
        # Files that were joined to a marked one need not be UTF-8.
        stated = encoding or (marked if marked != "utf_8" else None)
        self.encoding = codecs.lookup(stated or self._detect_encoding()).name
        if stated and not encoding:
            console.info(f"Reading {path} as {self.encoding}, as its byte-order mark says")

    def blocks(self, characters: int) -> Generator[tuple[str, int], None, None]:
        """Whole lines, each ended by a line feed, with the count of the file's bytes read so far."""
        try:
            yield from self._blocks(characters, self.encoding, "strict")
        except UnicodeError as error:
            raise DenseDemoError(
                f"{self.path} is not {self.encoding} throughout ({error}). Name its encoding with "
                "--encoding, or save it as UTF-8."
            ) from error

    def _blocks(self, characters: int, encoding: str, errors: str) -> Iterator[tuple[str, int]]:
        with self._open() as (stream, raw), io.TextIOWrapper(stream, encoding, errors) as text:
            lines = 0
            while block := text.read(characters):
                block = block if lines else block.removeprefix("\ufeff")
                if not block.endswith("\n"):
                    room = LONGEST_LINE - len(block.rpartition("\n")[2])
                    rest = text.readline(room + 1).removesuffix("\n")
                    if len(rest) > room:
                        line = lines + block.count("\n") + 1
                        raise DenseDemoError(
                            f"{self.path}, line {line}: it is longer than the limit of "
                            f"{LONGEST_LINE:,} characters. Put each row on a line of its own."
                        )
                    block += rest + "\n"
                lines += block.count("\n")
                yield block, raw.tell()

    def _detect_encoding(self) -> str:
        blocks = (block for block, _ in self._blocks(_BLOCK_CHARACTERS, "utf-8", "surrogateescape"))
        block = next((block for block in blocks if not block.isascii()), "")
        cells = [cell for cell in _CELL.findall(block) if not cell.isascii()]
        if not (cells and _UNDECODED.search(cells[0])):
            return "utf-8"
        # The library is made for prose, and would misjudge a few words among rows of numbers.
        prose = "".join(f"{cell} and the " for cell in dict.fromkeys(cells))
        sample = prose.encode("utf-8", "surrogateescape") * (1 + _SAMPLE_BYTES // len(prose))
        match = charset_normalizer.from_bytes(sample, threshold=1, cp_isolation=_ENCODINGS).best()
        if match is None:
            raise DenseDemoError(
                f"{self.path} is not UTF-8, and its encoding is unknown. Name it with --encoding."
            )
        example = str(match).partition(" and the ")[0]
        console.info(
            f"Reading {self.path} as {match.encoding}, which gives {example[:40]!r}. If that is "
            "garbled, pass --encoding."
        )
        return match.encoding

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """The unpacked bytes, and the file beneath them."""
        # Given no name, xopen goes by the content: browsers unpack a .gz and keep its name.
        with open(os.open(self.path, os.O_RDONLY), "rb") as raw:
            try:
                with xopen(raw, "rb", threads=0) as stream:
                    yield stream, raw
            except (DenseDemoError, UnicodeError, MemoryError, BrokenPipeError):
                raise
            except Exception as error:  # each library that xopen may pick has its own
                raise DenseDemoError(
                    f"{self.path} is cut short or corrupt ({error}). Copy it again."
                ) from error
