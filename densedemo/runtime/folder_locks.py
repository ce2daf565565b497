"""Keeps other jobs out of the folders that this process writes to.

A process may lock one folder several times, as when it holds both its results and its checkpoints.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from densedemo.files import Name, acquire_lock, local_path, locate, writing
from densedemo.object_stores.leases import Lease
from densedemo.object_stores.paths import ObjectPath
from densedemo.runtime.process import this_process


def lock_folder(path: Name) -> None:
    """Creates a folder, and keeps other jobs from writing there until this process ends."""
    process = this_process()
    if isinstance(folder := locate(path), ObjectPath):
        if folder not in process.leases:
            lease = process.leases[folder] = Lease(folder / ".lock", folder, "folder")
            process.exit_callbacks.append(lambda _: lease.release())
        return
    locks = process.folder_locks
    with writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        lock_file = (folder / ".lock").resolve()
        lock_file.touch()
        status = lock_file.stat()
        if (status.st_dev, status.st_ino) not in locks:
            locks[status.st_dev, status.st_ino] = acquire_lock(lock_file, path, "folder")


def confirm_lock(folder: ObjectPath) -> None:
    """Raises if this process has locked a folder in an object store, and another job has since taken it."""
    if lease := this_process().leases.get(folder):
        lease.confirm()


@contextmanager
def claimed_folder(path: str | Path) -> Iterator[None]:
    """Locks a folder for the length of the block, and leaves no lock file behind."""
    locks = this_process().folder_locks
    held_before = set(locks)
    lock_folder(local_path(path))
    added = locks.keys() - held_before
    try:
        yield
    finally:
        for lock in map(locks.pop, added):
            Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()
