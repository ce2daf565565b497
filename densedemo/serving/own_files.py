"""Tells the files that `predict` and `export-table` wrote, which they may replace, from all others."""

import csv
import json
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from densedemo import files

SCORES, ITEM_VECTORS, TABLE = "scores", "item vectors", "a table's rows"
_KEY = b"densedemo"
_SCORE = re.compile(r"(.*_)?(probability|logit|prediction|label)|output(_[0-9]+)?", re.DOTALL)
_LONGEST_HEADER = 1 << 20


def mark(kind: str, names: Sequence[str]) -> bytes:
    """Returns the mark of a file of this kind.

    It lists the columns or arrays, so that a file to which somebody has added one counts as theirs.
    """
    return json.dumps({"holds": kind, "names": list(names)}).encode()


def marked(schema: pa.Schema, kind: str) -> pa.Schema:
    """Returns the schema for a Parquet file of this kind, with its mark."""
    return schema.with_metadata({_KEY: mark(kind, schema.names)})


def check_replaceable(path: Path, kind: str, header: Sequence[str] = ()) -> None:
    """Refuses a file that holds anything else. `header` has the names that a new CSV file will get."""

    def is_of_kind(existing: Path) -> bool:
        with suppress(OSError, ValueError, csv.Error, zipfile.BadZipFile, pa.ArrowException):
            return _holds(existing, kind, header)
        return False

    files.check_replaceable(path, f"a file of {kind} that densedemo wrote", is_of_kind)


def _holds(path: Path, kind: str, header: Sequence[str]) -> bool:
    if path.suffix.lower() == ".parquet":
        schema = pq.read_schema(path)
        return (schema.metadata or {}).get(_KEY) == mark(kind, schema.names)
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            return archive.comment == mark(kind, archive.namelist())
    return _holds_scores(path, header)


def _holds_scores(path: Path, header: Sequence[str]) -> bool:
    """Returns whether a CSV file has the new header, or one of ids and scores. CSV has no room for a mark."""
    with open(path, encoding="utf-8", newline="") as file:
        line = file.readline(_LONGEST_HEADER)
    names = next(csv.reader([line]))
    if line != ",".join('"{}"'.format(name.replace('"', '""')) for name in names) + "\n":
        return False
    scores = names[2:] if names[:2] == ["user", "item"] else names[1:]
    has_logits = any(name.endswith("logit") for name in scores)
    return names == list(header) or (has_logits and all(map(_SCORE.fullmatch, scores)))
