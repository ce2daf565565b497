"""Writes one table of a checkpoint as the files that `sok.load` reads."""

import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from densedemo.arrays import Array
from densedemo.checkpoint.format import sok_dump
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.errors import DenseDemoError
from densedemo.files import Location, claimed, staged, writing


def write_dump(checkpoint: Checkpoint, table: int, folder: Location) -> list[str]:
    """Adds the table with this number to a folder, and returns the names of its files.

    Its optimizer state goes along if SOK has that optimizer. The file of keys appears last.
    """
    info, rows = checkpoint.manifest.tables[table], checkpoint.manifest.row_count(table)
    name, slots = sok_dump.file_name(info.name), sok_dump.slots_for(list(info.state))
    if not rows:
        raise DenseDemoError(f"table {info.name!r} has no rows, and SOK loads no empty table.")
    headers = {
        f"{name}-key": sok_dump.header(sok_dump.KEYS, "<i8"),
        f"{name}-weight": sok_dump.header(sok_dump.WEIGHTS, "<f4"),
        **{f"{name}-{s.suffix}": sok_dump.header(sok_dump.STATE, "<f4", s.name) for s in slots},
    }
    with ExitStack() as stack:
        stack.enter_context(claimed(folder / f"{name}-key"))
        with writing(folder):
            if (folder / f"{name}-key").exists():
                raise DenseDemoError(f"{folder} has a dump of {name} already. Name another folder.")
        paths = [stack.enter_context(staged(folder / file)) for file in headers]
        arrays = [
            _mapped(path, header, "<f4" if i else "<i8", (rows, info.width) if i else (rows,))
            for i, (path, header) in enumerate(zip(paths, headers.values(), strict=True))
        ]
        done = 0
        for _, keys, matrices in checkpoint.rows(only=[table]):
            # `sok.Variable` takes its rows by their order in the file, whatever keys that states.
            places = keys - info.first_key if info.rows else slice(done, done + len(keys))
            state = (
                matrix + np.float32(slot.offset)
                for matrix, slot in zip(matrices[1:], slots, strict=False)
            )
            for array, values in zip(arrays, (keys, matrices[0], *state), strict=True):
                array[places] = values
            done += len(keys)
    return list(headers)


def _mapped(path: Path, header: bytes, dtype: str, shape: tuple[int, ...]) -> Array:
    """Returns the numbers of a new file. Its room is taken first, since a full disk kills a map's writer."""
    with open(path, "wb") as file:
        file.write(header)
        os.posix_fallocate(
            file.fileno(), len(header), np.dtype(dtype).itemsize * int(np.prod(shape))
        )
    return np.memmap(path, dtype, "r+", len(header), shape)
