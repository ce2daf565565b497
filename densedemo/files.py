"""Decides where files go, and writes them so that they appear whole or not at all."""

import errno
import fcntl
import os
import platform
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from densedemo.errors import DenseDemoError

if TYPE_CHECKING:
    from filelock import BaseFileLock

_SECONDS_FOR_A_LOCK = 15  # The workers of a killed job take a moment to go.
_SCRATCH_NAME = re.compile(r"\.densedemo-(?P<host>[0-9a-f]{8})-\w+\.tmp")
_SECONDS_UNTIL_STALE = 86_400  # after which another host's scratch folder counts as abandoned


@contextmanager
def staged(path: str | Path) -> Iterator[Path]:
    """Yields a temporary file, which replaces `path` if the block succeeds."""
    with staging() as stage, writing(path):
        yield stage(path)


@contextmanager
def staging() -> Iterator[Callable[[str | Path], Path]]:
    """Yields a function that gives a temporary file for a path.

    If the block succeeds, each replaces its path, and keeps the permissions of a file that was there.
    """
    with ExitStack() as stack:
        folders: dict[Path, Path] = {}
        moves: list[tuple[Path, Path]] = []

        def stage(path: str | Path) -> Path:
            target = _file_at(path)
            with writing(path):
                if target.parent not in folders:
                    folders[target.parent] = stack.enter_context(scratch_folder(target.parent))
                temporary = folders[target.parent] / str(len(moves))
                temporary.touch()
            moves.append((temporary, target))
            return temporary

        yield stage
        for temporary, target in moves:
            with writing(target):
                sync(temporary)
            with suppress(OSError):  # The file is new, or its file system has no permissions.
                shutil.copymode(target, temporary)
        for temporary, target in moves:
            with writing(target):
                temporary.replace(target)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a private, hidden folder in `parent`, and removes it after the block.

    The folder is locked while it is in use. If its process is killed, the lock goes, and the next
    call for that parent removes the folder.
    """
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_scratch(parent)
    with ExitStack() as stack:
        while True:  # Another process may remove a new folder as abandoned before it is locked.
            folder = Path(tempfile.mkdtemp(".tmp", f".densedemo-{_host_tag()}-", parent))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                stack.enter_context(_lock_scratch(folder))
            except (BlockingIOError, FileNotFoundError):
                continue
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
            break
        yield folder


def remove_abandoned_scratch(parent: Path) -> None:
    """Removes the scratch folders of this user's killed processes.

    Some shared file systems show no host the locks of another, so a folder that another host made
    must also have lain unchanged for a day.
    """
    for folder in parent.glob(".densedemo-*.tmp"):
        with suppress(OSError):
            name = _SCRATCH_NAME.fullmatch(folder.name)
            if not name or folder.is_symlink() or folder.stat().st_uid != os.geteuid():
                continue
            if name["host"] != _host_tag():
                changed = max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))
                if time.time() - changed < _SECONDS_UNTIL_STALE:
                    continue
            with _lock_scratch(folder):
                shutil.rmtree(folder, ignore_errors=True)
            folder.rmdir()  # NFS keeps the lock's file until it is closed.


def _lock_scratch(folder: Path) -> IO[str]:
    """Locks a scratch folder until the returned file is closed.

    It raises BlockingIOError if the folder is in use, and FileNotFoundError if it has just gone.
    """
    file = open(folder / ".lock", "a")  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
            raise FileNotFoundError(file.name)
    except OSError:
        file.close()
        raise
    return file


def _host_tag() -> str:
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"


def check_writable(path: str | Path) -> None:
    """Fails now, rather than after hours of work, if `path` cannot be written."""
    target = _file_at(path)
    with writing(path), scratch_folder(target.parent) as folder:
        (folder / target.name).touch()  # The name may be too long.


def check_replaceable(path: str | Path, kind: str, is_of_kind: Callable[[Path], object]) -> None:
    """Refuses an output whose name is taken by another kind of file. An empty file may be replaced.

    `kind` completes "it is not ...". `is_of_kind` is asked only about a plain file with content.
    """
    target = local_path(path)
    with writing(path):
        if target.is_file() and target.stat().st_size and not is_of_kind(target):
            raise DenseDemoError(
                f"{path} exists and is not {kind}, so it is not replaced. Choose another name for "
                "the output, or remove that file first."
            )


def starts_like(pattern: bytes) -> Callable[[Path], bool]:
    """Returns a test for `check_replaceable`: whether a file begins with this regular expression."""

    def matches(path: Path) -> bool:
        with open(path, "rb") as file:
            return bool(re.match(pattern, file.read(4096)))

    return matches


def check_room(path: str | Path, size: int, cure: str) -> None:
    """Fails now, rather than once the disk is full, if a file of so many bytes cannot fit."""
    folders = Path(os.path.realpath(local_path(path))).parents
    with writing(path):
        disk = shutil.disk_usage(next(folder for folder in folders if folder.exists()))
    if disk.total and size > disk.total - disk.used:  # Some file systems tell no sizes.
        raise DenseDemoError(
            f"cannot write {path}: it needs {size / 2**30:,.1f} GB, and its disk has "
            f"{disk.free / 2**30:,.1f} GB of free space. {cure}, or choose another disk."
        )


@contextmanager
def claimed(path: str | Path) -> Iterator[None]:
    """Locks an output file for the block, and refuses one that another running job is going to write."""
    check_writable(path)
    target = Path(os.path.realpath(local_path(path)))
    marker = target.with_name(f".{target.name[:200]}.lock")
    with writing(path):
        lock = acquire_lock(marker, path, "file")
    try:
        yield
    finally:
        marker.unlink(missing_ok=True)
        lock.release()


def acquire_lock(marker: Path, guarded: str | Path, kind: str) -> "BaseFileLock":
    """Locks the file `marker` on behalf of `guarded`, which an error calls a `kind`, such as "folder"."""
    from filelock import FileLock, Timeout  # `make gpu-check` runs where it is not installed.

    lock = FileLock(marker, thread_local=False)
    try:
        with suppress(NotImplementedError):  # Some file systems have no locks.
            lock.acquire(_SECONDS_FOR_A_LOCK)
    except Timeout as error:
        raise DenseDemoError(
            f"another running job saves to {guarded}. End it, or name another {kind}."
        ) from error
    return lock


def refuse_overwrite(output: str | Path, inputs: list[str]) -> None:
    """Refuses an output that is one of the inputs, under any name."""
    output = os.path.expanduser(output)
    for source in inputs:
        if os.path.exists(output) and os.path.exists(source) and os.path.samefile(output, source):
            raise DenseDemoError(f"{output} is also an input. Choose another name for the output.")


def local_path(path: str | os.PathLike[str]) -> Path:
    """Returns the path with `~` expanded. It refuses a URL, which would become a folder called `gs:`."""
    if scheme := re.match(r"([a-z][a-z0-9]+):/", os.fspath(path)):
        raise DenseDemoError(
            f"{path}: {scheme[1]}:// paths are not supported. Use a folder on a file system that "
            "all workers have mounted, and copy from there."
        )
    return Path(path).expanduser()


def cache_dir(name: str) -> Path:
    """Creates and returns the folder `name` under `$DENSEDEMO_CACHE`, or else in the user's cache."""
    root = os.environ.get("DENSEDEMO_CACHE")
    if not root:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "densedemo")
    path = Path(root) / name
    path.mkdir(parents=True, exist_ok=True)
    return path


def private_cache_dir(name: str) -> Path:
    """Returns a `cache_dir` that other users cannot read. If one of them has the name, it adds our id."""
    path = cache_dir(name)
    if path.stat().st_uid != os.geteuid():
        path = cache_dir(f"{name}-{os.geteuid()}")
    with suppress(OSError):  # Some file systems have no permissions.
        path.chmod(0o700)
    return path


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (error.errno == errno.EINVAL and path.is_dir()):  # Some cannot sync a folder.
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


def _file_at(path: str | Path) -> Path:
    """Returns the file that a name stands for, once links are followed. It need not exist."""
    target = Path(os.path.realpath(local_path(path)))
    with writing(path):
        if target.exists() and not target.is_file():
            raise DenseDemoError(f"cannot write {path}: it is a folder or a device. Name a file.")
    return target
