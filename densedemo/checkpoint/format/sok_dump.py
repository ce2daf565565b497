"""Reads what SOK 2's `sok.dump` writes: `<table>-key` and `<table>-weight`."""

import glob
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from densedemo.arrays import Array

_HEADER = struct.Struct(">256xI32xI")  # the kind of file (0: keys, 1: weights), and its type
_TYPES = ("<i4", "<i8", "<u4", "<u8", "<f2", "<f4", "<f8")


def prefix_of(path: Path, table: str) -> str | None:
    """Returns what the paths of a dump's files begin with, or None if `path` names no dump.

    `path` may be either file, that common start, or the dump's folder.
    """
    if path.is_dir():
        names = sorted(file.name.removesuffix("-key") for file in path.glob("*-key"))
        if table not in names and len(names) != 1:
            listing = ", ".join(f"{name}-key" for name in names) or "none"
            raise ValueError(f"name one <table>-key file of the folder, which has {listing}")
        return str(path / (table if table in names else names[0]))
    prefix = re.sub(r"-(key|weight)$", "", str(path))
    return prefix if prefix != str(path) or Path(f"{path}-key").exists() else None


def state_files(prefix: str) -> list[str]:
    """Returns the files of the dump's optimizer state, which are named `<table>-<Optimizer>-<slot>`."""
    return sorted(glob.glob(f"{glob.escape(prefix)}-*-*"))


def read(prefix: str, piece_rows: int) -> Iterator[tuple[Array, Array]]:
    """Yields the keys and their vectors, in pieces of `piece_rows` rows."""
    key_type, count = _read_header(Path(f"{prefix}-key"), kind=0)
    weight_type, floats = _read_header(Path(f"{prefix}-weight"), kind=1)
    width, spare = divmod(floats, count) if count else (0, floats)
    if spare:
        raise ValueError(f"{floats:,} weights do not divide among {count:,} keys")
    with open(f"{prefix}-key", "rb") as key_file, open(f"{prefix}-weight", "rb") as weight_file:
        key_file.seek(_HEADER.size)
        weight_file.seek(_HEADER.size)
        while len(keys := np.fromfile(key_file, key_type, min(piece_rows, count))):
            weights = np.fromfile(weight_file, weight_type, len(keys) * width)
            yield keys, weights.reshape(len(keys), width)


def _read_header(path: Path, kind: int) -> tuple[np.dtype, int]:
    """Returns the type of the file's numbers, and their count."""
    if not path.exists():
        raise ValueError(f"{path} is missing")
    with open(path, "rb") as file:
        header = file.read(_HEADER.size)
    stated_kind, code = _HEADER.unpack(header) if len(header) == _HEADER.size else (None, 0)
    if stated_kind != kind or code >= len(_TYPES):
        raise ValueError(f"{path} does not start with SOK's header for such a file")
    dtype = np.dtype(_TYPES[code])
    count, spare = divmod(path.stat().st_size - _HEADER.size, dtype.itemsize)
    if spare:
        raise ValueError(f"{path} is cut short")
    return dtype, count
