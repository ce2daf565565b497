"""Keeps other jobs out of the folders that this process writes to.

A process may lock one folder several times, as when it holds both its results and its checkpoints.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from densedemo.files import acquire_lock, local_path, writing
from densedemo.runtime.process import this_process


def lock_folder(path: str | Path) -> None:
    """Creates a folder, and keeps other jobs from writing there until this process ends."""
    locks = this_process().folder_locks
    with writing(path):
        local_path(path).mkdir(parents=True, exist_ok=True)
        lock_file = (local_path(path) / ".lock").resolve()
        lock_file.touch()
        status = lock_file.stat()
        if (status.st_dev, status.st_ino) not in locks:
            locks[status.st_dev, status.st_ino] = acquire_lock(lock_file, path, "folder")


@contextmanager
def claimed_folder(path: str | Path) -> Iterator[None]:
    """Locks a folder for the length of the block, and leaves no lock file behind."""
    locks = this_process().folder_locks
    held_before = set(locks)
    lock_folder(path)
    added = locks.keys() - held_before
    try:
        yield
    finally:
        for lock in map(locks.pop, added):
            Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()
