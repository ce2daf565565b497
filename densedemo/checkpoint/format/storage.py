"""Reads and writes the bytes of a checkpoint's files, and names the two ways in which reading fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from densedemo.errors import DenseDemoError
from densedemo.files import Location, sync, writing
from densedemo.object_stores.paths import ObjectPath, reaching


class DamagedError(DenseDemoError):
    """A checkpoint is incomplete or corrupt, so an older one should be tried."""

    def __init__(self, path: Location, what: str) -> None:
        super().__init__(f"{path} {what}. Copy the checkpoint again, or use an older one.")
        self.fact = f"{path} {what}"  # the message without its advice


def unreadable(path: Location, error: OSError) -> DenseDemoError:
    """Returns the error for a failed read. That is no damage: the checkpoint must not be set aside."""
    reason = error.strerror or error
    return DenseDemoError(f"cannot read {path}: {reason}. Check its rights and its disk.")


def size_of(path: Location) -> int:
    """Returns the size of a file that a checkpoint must have."""
    if isinstance(path, ObjectPath):
        if not (entry := path.entry()):
            raise DamagedError(path, "is missing")
        return entry.size
    try:
        return path.stat().st_size
    except FileNotFoundError as error:
        raise DamagedError(path, "is missing") from error
    except OSError as error:
        raise unreadable(path, error) from error


def read(path: Location, offset: int, length: int) -> bytes:
    """Returns a range of a file's bytes, or fewer if the file ends before."""
    try:
        with reaching(path), path.open("rb", 0 if isinstance(path, ObjectPath) else -1) as file:
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise unreadable(path, error) from error


@contextmanager
def new_file(path: Location) -> Iterator[BinaryIO]:
    """Yields a file to write, whose bytes are on the disk when the block ends."""
    with writing(path):
        if isinstance(path, ObjectPath):
            with path.writer() as stream:
                yield stream
            return
        with open(path, "wb") as file:
            yield file
        sync(path)
