"""Decides where files go, and writes them so that they appear whole or not at all."""

import errno
import fcntl
import os
import platform
import re
import secrets
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeAlias

from densedemo.errors import DenseDemoError
from densedemo.object_stores.leases import Lease
from densedemo.object_stores.paths import SCHEMES, ObjectPath, reaching

if TYPE_CHECKING:
    from filelock import BaseFileLock

Location: TypeAlias = Path | ObjectPath
Name: TypeAlias = str | os.PathLike[str] | ObjectPath  # as a user or a caller gives a location

_SECONDS_FOR_A_LOCK = 15  # The workers of a killed job take a moment to go.
_SCRATCH_NAME = re.compile(r"\.densedemo-(?P<host>[0-9a-f]{8})-\w+\.tmp")
_SECONDS_UNTIL_STALE = 86_400  # after which another host's scratch folder counts as abandoned


def locate(name: Name) -> Location:
    """Returns the place in an object store that a URL names, or else the path with `~` expanded."""
    if isinstance(name, ObjectPath):
        return name
    if in_store := ObjectPath.parse(os.fspath(name)):
        return in_store
    if scheme := re.match(r"([a-z][a-z0-9]+):/", os.fspath(name)):
        if scheme[1] in dict(SCHEMES):
            raise DenseDemoError(
                f"a URL begins with {scheme[1]}://, and this one has lost a slash. Give it as text, and "
                "not as a pathlib.Path."
            )
        raise DenseDemoError(
            f"{scheme[1]}:// paths are not supported. Use a path on a file system, or a URL with "
            "s3://, gs:// or hdfs://."
        )
    return Path(name).expanduser()


def local_path(name: Name) -> Path:
    """Returns what `locate` does, for a file that cannot lie in an object store."""
    if isinstance(path := locate(name), ObjectPath):
        raise DenseDemoError(
            f"{path} is in an object store, and this file or folder must be on a file system. Use a path "
            "there."
        )
    return path


@contextmanager
def local_copy(name: Name) -> Iterator[Path]:
    """Yields a file's own path, or that of a temporary copy if it lies in an object store."""
    if isinstance(path := locate(name), Path):
        yield path
        return
    if not path.is_file():
        raise DenseDemoError(f"{path.absence()}. Check the name.")
    with scratch_for(path) as folder:
        with writing(folder):
            path.download(folder / "copy")
        yield folder / "copy"


@contextmanager
def staged(path: Name) -> Iterator[Path]:
    """Yields a temporary file, which replaces `path` if the block succeeds."""
    if isinstance(target := locate(path), ObjectPath):
        with scratch_for(target) as folder, writing(folder):
            yield folder / "output"
            target.upload(folder / "output")
        return
    with staging() as stage, writing(path):
        yield stage(path if isinstance(path, str) else target)


@contextmanager
def scratch_for(path: Name) -> Iterator[Path]:
    """Yields a `scratch_folder` beside a file, or among the temporary files if that is in an object store."""
    target = locate(path)
    is_local = isinstance(target, Path)
    parent = Path(os.path.realpath(str(target))).parent if is_local else Path(tempfile.gettempdir())
    with ExitStack() as stack:
        with writing(path if is_local else parent):
            folder = stack.enter_context(scratch_folder(parent))
        yield folder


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


def check_writable(path: Name) -> None:
    """Fails now, rather than after hours of work, if `path` cannot be written."""
    if isinstance(target := locate(path), ObjectPath):
        if target.is_dir():
            raise DenseDemoError(f"cannot write {path}: it is a folder. Name a file.")
        probe = target.with_name(f".densedemo-{secrets.token_hex(6)}.tmp")
        probe.write_bytes(b"writable")
        probe.unlink()
        return
    target = _file_at(path)
    with writing(path), scratch_folder(target.parent) as folder:
        (folder / target.name).touch()  # The name may be too long.


def check_replaceable(path: Name, kind: str, is_of_kind: Callable[[IO[bytes]], object]) -> None:
    """Refuses an output whose name is taken by another kind of file. An empty file may be replaced.

    `kind` completes "it is not ...". `is_of_kind` is given only a plain file with content, open at its start.
    """
    target = locate(path)
    with writing(path), reaching(path):
        if not target.is_file():
            return
        with target.open("rb") as file:
            has_content = bool(file.read(1))
            file.seek(0)
            if has_content and not is_of_kind(file):
                raise DenseDemoError(
                    f"{path} exists and is not {kind}, so it is not replaced. Choose another name for "
                    "the output, or remove that file first."
                )


def starts_like(pattern: bytes) -> Callable[[IO[bytes]], bool]:
    """Returns a test for `check_replaceable`: whether a file begins with this regular expression."""
    return lambda file: bool(re.match(pattern, file.read(4096)))


def check_room(path: Name, size: int, cure: str) -> None:
    """Fails now, rather than once the disk is full, if a file of so many bytes cannot fit."""
    target = locate(path)
    on_disk = target if isinstance(target, Path) else Path(tempfile.gettempdir(), "output")
    folders = Path(os.path.realpath(on_disk)).parents
    with writing(path):
        disk = shutil.disk_usage(next(folder for folder in folders if folder.exists()))
    if disk.total and size > disk.total - disk.used:  # Some file systems tell no sizes.
        raise DenseDemoError(
            f"cannot write {path}: it needs {size / 2**30:,.1f} GB, and its disk has "
            f"{disk.free / 2**30:,.1f} GB of free space. {cure}, or choose another disk."
        )


@contextmanager
def claimed(path: Name) -> Iterator[None]:
    """Locks an output file for the block, and refuses one that another running job is going to write."""
    check_writable(path)
    if isinstance(target := locate(path), ObjectPath):
        with Lease(target.with_name(f".{target.name[:200]}.lock"), path, "file"):
            yield
        return
    target = Path(os.path.realpath(target))
    marker = target.with_name(f".{target.name[:200]}.lock")
    with writing(path):
        lock = acquire_lock(marker, path, "file")
    try:
        yield
    finally:
        marker.unlink(missing_ok=True)
        lock.release()


def acquire_lock(marker: Path, guarded: Name, kind: str) -> "BaseFileLock":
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


def refuse_overwrite(output: Name, inputs: Iterable[str]) -> None:
    """Refuses an output that is one of the inputs, under any name."""
    target = locate(output)
    with writing(output):
        if not target.is_file():
            return
    for source in map(locate, inputs):
        are_local = isinstance(source, Path) and isinstance(target, Path) and source.exists()
        if source == target or (are_local and os.path.samefile(str(source), str(target))):
            raise DenseDemoError(f"{target} is also an input. Choose another name for the output.")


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
def writing(path: Name) -> Iterator[None]:
    """Turns a full disk and its like into an error that names `path`."""
    try:
        yield
    except OSError as error:
        raise DenseDemoError(
            f"cannot write {path}: {error.strerror or error}. Choose a writable folder with free space."
        ) from error


def _file_at(path: Name) -> Path:
    """Returns the file that a name stands for, once links are followed. It need not exist."""
    target = Path(os.path.realpath(local_path(path)))
    with writing(path):
        if target.exists() and not target.is_file():
            raise DenseDemoError(f"cannot write {path}: it is a folder or a device. Name a file.")
    return target
