"""Reads what SOK 2's `sok.dump` writes: `<table>-key` and `<table>-weight`."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_HEADER_BYTES = 296
_KIND, _TYPE = slice(256, 260), slice(292, 296)
_TYPES = ("<i4", "<i8", "<u4", "<u8", "<f2", "<f4", "<f8")


def prefix_of(path: Path, table: str) -> str | None:
    """Takes either file, their common start, or the dump's folder. None if it is no dump."""
    if path.is_dir():
        names = sorted(file.name.removesuffix("-key") for file in path.glob("*-key"))
        if table not in names and len(names) != 1:
            found = ", ".join(f"{name}-key" for name in names) or "none"
            raise ValueError(f"name one <table>-key file of the folder, which has {found}")
        return str(path / (table if table in names else names[0]))
    prefix = re.sub(r"-(key|weight)$", "", str(path))
    return prefix if prefix != str(path) or Path(f"{path}-key").exists() else None


def state_files(prefix: str) -> list[str]:
    """The dump's optimizer state, as `<table>-<Optimizer>-<slot>`."""
    return sorted(glob.glob(f"{glob.escape(prefix)}-*-*"))


def read(prefix: str, step: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    (keys, key_type, count), (weights, weight_type, floats) = (
        _header(Path(f"{prefix}-{name}"), kind) for kind, name in enumerate(("key", "weight"))
    )
    width, spare = divmod(floats, count) if count else (0, floats)
    if spare:
        raise ValueError(f"{floats:,} weights do not divide among {count:,} keys")
    for start in range(0, count, step):
        rows = min(step, count - start)
        offsets = [
            _HEADER_BYTES + start * n for n in (key_type.itemsize, width * weight_type.itemsize)
        ]
        yield (
            np.fromfile(keys, key_type, rows, offset=offsets[0]),
            np.fromfile(weights, weight_type, rows * width, offset=offsets[1]).reshape(rows, width),
        )


def _header(path: Path, kind: int) -> tuple[Path, np.dtype, int]:
    if not path.exists():
        raise ValueError(f"{path} is missing")
    with open(path, "rb") as file:
        header = file.read(_HEADER_BYTES)
    code = int.from_bytes(header[_TYPE], "big")
    if (
        len(header) < _HEADER_BYTES
        or int.from_bytes(header[_KIND], "big") != kind
        or code >= len(_TYPES)
    ):
        raise ValueError(f"{path} does not start with SOK's header for such a file")
    dtype = np.dtype(_TYPES[code])
    count, spare = divmod(path.stat().st_size - _HEADER_BYTES, dtype.itemsize)
    if spare:
        raise ValueError(f"{path} is cut short")
    return path, dtype, count
