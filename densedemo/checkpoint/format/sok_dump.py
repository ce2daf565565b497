"""The files of SOK 2's `sok.dump`: `<variable>-key`, `-weight`, and `-<Optimizer>-<slot>` for the state.

Each has a header, and then the numbers of one row after another.
"""

import glob
import re
import string
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from densedemo.arrays import Array

KEYS, WEIGHTS, STATE = range(3)  # the kinds of file
# A header has a name that SOK leaves blank, the kind of file, the slot's name, and the type of its numbers.
_HEADER = struct.Struct(">256sI32sI")
HEADER_BYTES = _HEADER.size
_TYPES = ("<i4", "<i8", "<u4", "<u8", "<f2", "<f4", "<f8")


class Slot(NamedTuple):
    """One matrix of an optimizer's state. SOK's value is ours plus the `offset`."""

    optimizer: str
    name: str
    offset: float = 0.0

    @property
    def suffix(self) -> str:
        return f"{self.optimizer}-{self.name}"


def slots_for(state: Sequence[str]) -> list[Slot]:
    """Returns SOK's slots for a rule whose state has these names, or none if SOK has no such optimizer."""
    return {
        ("accumulator",): [Slot("Adagrad", "accumulator")],
        ("momentum", "velocity"): [Slot("Adam", "m"), Slot("Adam", "v")],
        ("squares", "linear"): [Slot("Ftrl", "accumulator", 0.1), Slot("Ftrl", "linear")],
    }.get(tuple(state), [])


def file_name(table: str) -> str:
    """Returns what a dump calls the variable of this name. TensorFlow ends that name in `:0`."""
    return re.sub(f"[{re.escape(string.punctuation)}]", "_", f"{table}:0")


def prefix_of(path: Path, table: str) -> str | None:
    """Returns what the paths of a dump's files begin with, or None if `path` names no dump.

    `path` may be the dump's folder, the file of its keys or weights, or their common start.
    """
    if path.is_dir():
        names = sorted(file.name.removesuffix("-key") for file in path.glob("*-key"))
        own = [name for name in (table, file_name(table), file_name(table)[:-2]) if name in names]
        if not own and len(names) != 1:
            listing = ", ".join(f"{name}-key" for name in names) or "none"
            raise ValueError(f"name one <table>-key file of the folder, which has {listing}")
        return str(path / (own or names)[0])
    if (prefix := re.sub(r"-(key|weight)$", "", str(path))) != str(path):
        return prefix
    return next((start for start in (prefix, f"{prefix}_0") if Path(f"{start}-key").exists()), None)


def state_in(prefix: str) -> list[str]:
    """Returns the suffixes of the dump's files of optimizer state."""
    return sorted(name[len(prefix) + 1 :] for name in glob.glob(f"{glob.escape(prefix)}-*-*"))


def read(
    prefix: str, piece_rows: int, slots: Sequence[Slot] = ()
) -> Iterator[tuple[Array, list[Array]]]:
    """Yields keys with their vectors and then these slots, in pieces of `piece_rows` rows."""
    key_type, count = _read_header(Path(f"{prefix}-key"), KEYS)
    paths = [Path(f"{prefix}-{suffix}") for suffix in ("weight", *(slot.suffix for slot in slots))]
    headers = [_read_header(path, STATE if i else WEIGHTS) for i, path in enumerate(paths)]
    floats = headers[0][1]
    width, spare = divmod(floats, count) if count else (0, floats)
    if spare:
        raise ValueError(f"{floats:,} weights do not divide among {count:,} keys")
    for path, (_, numbers) in zip(paths, headers, strict=True):
        if numbers != floats:
            raise ValueError(f"{path} has {numbers:,} numbers, and the table {floats:,}")
    with ExitStack() as stack:
        files = [stack.enter_context(open(path, "rb")) for path in [Path(f"{prefix}-key"), *paths]]
        for file in files:
            file.seek(HEADER_BYTES)
        while len(keys := np.fromfile(files[0], key_type, min(piece_rows, count))):
            pairs = zip(files[1:], headers, strict=True)
            vectors, *state = (
                np.fromfile(f, t, len(keys) * width).reshape(len(keys), width)
                for f, (t, _) in pairs
            )
            yield (
                keys,
                [vectors, *(each - slot.offset for each, slot in zip(state, slots, strict=True))],
            )


def header(kind: int, dtype: str, slot: str = "") -> bytes:
    """Returns the bytes that go before the numbers of a file."""
    return _HEADER.pack(b" " * 256, kind, slot.encode().rjust(32), _TYPES.index(dtype))


def _read_header(path: Path, kind: int) -> tuple[np.dtype, int]:
    """Returns the type of the file's numbers, and their count."""
    if not path.exists():
        raise ValueError(f"{path} is missing")
    with open(path, "rb") as file:
        start = file.read(HEADER_BYTES)
    _, stated_kind, _, code = (
        _HEADER.unpack(start) if len(start) == HEADER_BYTES else (0, None, 0, 0)
    )
    if stated_kind != kind or code >= len(_TYPES):
        raise ValueError(f"{path} does not start with SOK's header for such a file")
    dtype = np.dtype(_TYPES[code])
    count, spare = divmod(path.stat().st_size - HEADER_BYTES, dtype.itemsize)
    if spare:
        raise ValueError(f"{path} is cut short")
    return dtype, count
