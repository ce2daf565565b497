"""Writes the files of `predict` and `export-table`, which replace only files of their own kind."""

import csv
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from densedemo import files
from densedemo.data.sources.chunk import NUMBER
from densedemo.errors import DenseDemoError
from densedemo.files import Location
from densedemo.object_stores.paths import reaching

SCORES, ITEM_VECTORS, TABLE = "scores", "item vectors", "a table's rows"
BEST_ITEMS = "users' best items"
_KEY = b"densedemo"
_SCORE = re.compile(r"(.*_)?(probability|logit|prediction|label)|output(_[0-9]+)?", re.DOTALL)
_LONGEST_HEADER = 1 << 20
_UNREADABLE = (OSError, ValueError, csv.Error, zipfile.BadZipFile, pa.ArrowException)


def check_suffix(path: Location, other: str) -> None:
    """Refuses a name that ends neither in .parquet nor in the `other` suffix."""
    if path.suffix.lower() not in (other, ".parquet"):
        raise DenseDemoError(f"{path} must end in {other} or .parquet, which chooses the format.")


def is_parquet(path: Location) -> bool:
    return path.suffix.lower() == ".parquet"


def mark(kind: str, names: Sequence[str]) -> bytes:
    """Returns the mark of a file of this kind.

    It lists the columns or arrays, so that a file to which somebody has added one counts as theirs.
    """
    return json.dumps({"holds": kind, "names": list(names)}).encode()


def check_replaceable(path: Location, kind: str, header: Sequence[str] = ()) -> None:
    """Refuses a file that holds anything else. `header` has the names that a new CSV file will get."""

    def is_of_kind(existing: IO[bytes]) -> bool:
        with suppress(*_UNREADABLE), reaching(path):
            if is_parquet(path):
                schema = pq.read_schema(existing)
                return (schema.metadata or {}).get(_KEY) == mark(kind, schema.names)
            if path.suffix.lower() == ".npz":
                with zipfile.ZipFile(existing) as archive:
                    return archive.comment == mark(kind, archive.namelist())
            return _holds_scores(existing, header)
        return False

    files.check_replaceable(path, f"a file of {kind} that densedemo wrote", is_of_kind)


def write_rows(path: Location, kind: str, parts: Iterator[pa.Table]) -> int:
    """Writes rows as Parquet or CSV, and returns their count. Without any part it writes no file.

    The file appears once it is whole. The first part's names decide which CSV file it may replace.
    """
    if not is_parquet(path):
        parts = map(_without_formulas, parts)
    if (first := next(parts, None)) is None:
        return 0
    check_replaceable(path, kind, first.column_names)
    open_writer = pq.ParquetWriter if is_parquet(path) else pyarrow.csv.CSVWriter
    count = 0
    with (
        files.staged(path) as temporary,
        open_writer(str(temporary), marked(first.schema, kind)) as writer,
    ):
        for rows in chain([first], parts):
            writer.write_table(rows)
            count += len(rows)
    return count


def marked(schema: pa.Schema, kind: str) -> pa.Schema:
    """Returns the schema for a Parquet file of this kind, with its mark."""
    return schema.with_metadata({_KEY: mark(kind, schema.names)})


def _without_formulas(rows: pa.Table) -> pa.Table:
    """Puts an apostrophe before each name and text that a spreadsheet would run as a formula."""

    def guard(texts: pa.Array) -> pa.Array:
        guarded = pc.replace_substring_regex(texts, r"^([=+\-@\t\r])", r"'\1")
        return pc.if_else(pc.match_substring_regex(texts, NUMBER), texts, guarded)

    columns = [guard(c) if c.type == pa.string() else c for c in rows.columns]
    return pa.table(columns, guard(pa.array(rows.column_names)).to_pylist())


def _holds_scores(file: IO[bytes], header: Sequence[str]) -> bool:
    """Returns whether a CSV file has the new header, or one of ids and scores. CSV has no room for a mark."""
    line = file.readline(_LONGEST_HEADER).decode()
    names = next(csv.reader([line]))
    if line != ",".join('"{}"'.format(name.replace('"', '""')) for name in names) + "\n":
        return False
    scores = names[2:] if names[:2] == ["user", "item"] else names[1:]
    has_logits = any(name.endswith("logit") for name in scores)
    return names == list(header) or (has_logits and all(map(_SCORE.fullmatch, scores)))
