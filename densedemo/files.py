"""Where files go, and writing them so that they appear whole or not at all."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from densedemo.errors import DenseDemoError

if TYPE_CHECKING:
    from filelock import BaseFileLock

_SECONDS_FOR_A_LOCK = 15  # the workers of a killed job take a moment to go
_folder_locks: dict[tuple[int, int], "BaseFileLock"] = {}  # by device and inode


@contextmanager
def staged(path: str | Path) -> Iterator[Path]:
    """Yields a temporary name beside `path`, which replaces `path` if the block succeeds."""
    temporary = _create_temporary(path)
    try:
        with writing(path):
            yield temporary
            sync(temporary)
            temporary.replace(os.path.realpath(local_path(path)))
    finally:
        temporary.unlink(missing_ok=True)


def check_writable(path: str | Path) -> None:
    """Fails now, rather than after hours of work, if `path` cannot be written."""
    _create_temporary(path).unlink()


def check_room(path: str | Path, size: int, cure: str) -> None:
    """Fails now, rather than once the disk is full, if a file of so many bytes cannot fit."""
    folders = Path(os.path.realpath(local_path(path))).parents
    with writing(path):
        disk = shutil.disk_usage(next(folder for folder in folders if folder.exists()))
    if disk.total and size > disk.total - disk.used:  # some file systems tell no sizes
        raise DenseDemoError(
            f"cannot write {path}: it needs {size / 2**30:,.1f} GB, and its disk has "
            f"{disk.free / 2**30:,.1f} GB of free space. {cure}, or choose another disk."
        )


def lock_folder(path: str | Path) -> None:
    """Creates a folder, and keeps other jobs from writing there until this process ends."""
    with writing(path):
        local_path(path).mkdir(parents=True, exist_ok=True)
        (marker := (local_path(path) / ".lock").resolve()).touch()
        status = marker.stat()
        if (status.st_dev, status.st_ino) not in _folder_locks:
            _folder_locks[status.st_dev, status.st_ino] = _acquire(marker, path, "folder")


@contextmanager
def claimed_folder(path: str | Path) -> Iterator[None]:
    """`lock_folder` for the length of the block, which then leaves nothing behind."""
    held = set(_folder_locks)
    lock_folder(path)
    new = _folder_locks.keys() - held
    try:
        yield
    finally:
        for lock in map(_folder_locks.pop, new):
            Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()


@contextmanager
def claimed(path: str | Path) -> Iterator[None]:
    """Refuses a file that another running job is going to write, which would replace this one's."""
    check_writable(path)
    target = Path(os.path.realpath(local_path(path)))
    marker = target.with_name(f".{target.name[:200]}.lock")
    with writing(path):
        lock = _acquire(marker, path, "file")
    try:
        yield
    finally:
        marker.unlink(missing_ok=True)
        lock.release()


def _acquire(marker: Path, guarded: str | Path, kind: str) -> "BaseFileLock":
    from filelock import FileLock, Timeout  # `make gpu-check` runs where it is not installed

    lock = FileLock(marker, thread_local=False)
    try:
        with suppress(NotImplementedError):  # a file system without locks
            lock.acquire(_SECONDS_FOR_A_LOCK)
    except Timeout as error:
        raise DenseDemoError(
            f"another running job saves to {guarded}. End it, or name another {kind}."
        ) from error
    return lock


def refuse_overwrite(output: str | Path, inputs: list[str]) -> None:
    output = os.path.expanduser(output)
    for source in inputs:
        if os.path.exists(output) and os.path.exists(source) and os.path.samefile(output, source):
            raise DenseDemoError(f"{output} is also an input. Choose another name for the output.")


def local_path(path: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which would otherwise become a folder called `gs:`."""
    if scheme := re.match(r"([a-z][a-z0-9]+):/", os.fspath(path)):
        raise DenseDemoError(
            f"{path}: {scheme[1]}:// paths are not supported. Use a folder on a file system that "
            "all workers have mounted, and copy from there."
        )
    return Path(path).expanduser()


def cache_dir(name: str) -> Path:
    """The folder `name` under `$DENSEDEMO_CACHE`, by default the user's cache; created if missing."""
    root = os.environ.get("DENSEDEMO_CACHE")
    if not root:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "densedemo")
    path = Path(root) / name
    path.mkdir(parents=True, exist_ok=True)
    return path


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (error.errno == errno.EINVAL and path.is_dir()):  # not every file system can
            raise
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: str | Path) -> Iterator[None]:
    """Turns a full disk and its like into an error that names `path`."""
    try:
        yield
    except OSError as error:
        raise DenseDemoError(
            f"cannot write {path}: {error.strerror or error}. Choose a writable folder with free space."
        ) from error


def _create_temporary(path: str | Path) -> Path:
    target = Path(os.path.realpath(local_path(path)))
    if target.exists() and not target.is_file():
        raise DenseDemoError(f"cannot write {path}: it is a folder or a device. Name a file.")
    temporary = target.with_name(f".{target.name[:200]}.{secrets.token_hex(4)}.tmp")
    with writing(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch(exist_ok=False)
    return temporary
