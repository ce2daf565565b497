"""The cache of data files, through which jobs train straight from logs and from object stores.

A job first holds all entries that it will use, whether or not they exist yet, and no other job evicts
those. Only the user who made an entry can read it.
"""

import fcntl
import math
import os
import secrets
import shutil
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from densedemo import console
from densedemo.data.converters.findings import Findings
from densedemo.data.format.datafile import open_data_file
from densedemo.errors import DenseDemoError
from densedemo.files import private_cache_dir, remove_abandoned_scratch, staged, writing
from densedemo.hashing import salt

LIMIT_VARIABLE = "DENSEDEMO_CACHE_GB"
_SHARE_OF_THE_DISK = 0.2  # the limit, unless one is stated
_JOINED = "joined-"


@dataclass(frozen=True)
class CacheEntry:
    """One data file of the cache, which may not have been made yet, and the findings on its rows."""

    path: Path

    def make(self, write: Callable[[Path], Findings], wait: bool = True) -> bool:
        """Has `write` fill a temporary file, unless the entry exists. Returns whether this call has made it.

        Without `wait`, it leaves the work to a process that has begun it.
        """
        with suppress(BlockingIOError), self._locked(wait):
            if not self.path.exists():
                with staged(self.path) as temporary:
                    with suppress(OSError):  # Some file systems have no permissions.
                        temporary.chmod(0o600)
                    self._notes.write_bytes(msgspec.msgpack.encode(write(temporary)))
                return True
        return False

    def findings(self) -> Findings:
        return msgspec.msgpack.decode(self._notes.read_bytes(), type=Findings)

    def remove_if_damaged(self, wait: bool = True) -> None:
        """Checks all checksums. Without `wait`, it leaves that to a process that is at it."""
        with suppress(BlockingIOError), self._locked(wait):
            if self.path.exists() and not self._is_sound():
                console.warn(f"The cached copy {self.path} is damaged. It is made again.")
                with writing(self.path):
                    self.path.unlink()

    def _is_sound(self) -> bool:
        with suppress(DenseDemoError, OSError, msgspec.MsgspecError):
            self.findings()
            open_data_file(str(self.path)).verify()
            return True
        return False

    @property
    def _notes(self) -> Path:
        return self.path.with_suffix(".findings")

    def _locked(self, wait: bool) -> IO[str]:
        return _locked(
            self.path.with_suffix(".making"), fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)
        )


class Cache:
    """The cache as one job sees it. What it has held stays for as long as this object lasts."""

    def __init__(self) -> None:
        try:
            self._folder = private_cache_dir("data")
        except OSError as error:
            raise DenseDemoError(
                f"cannot keep a copy of the logs in {error.filename}: {error.strerror}. Set "
                "DENSEDEMO_CACHE to a writable folder."
            ) from error
        self._limit = _limit_for(self._folder)

    def entry(self, *key: object, is_joined: bool = False) -> CacheEntry:
        """Returns the entry for all that decides its bytes. One that `is_joined` is cheap to make again."""
        return CacheEntry(self._folder / f"{_JOINED * is_joined}{salt(ascii(key)):016x}.file")

    def hold(self, entries: Collection[CacheEntry]) -> None:
        """Keeps other jobs from evicting these entries, and notes that they have been used now."""
        marker = self._folder / f"{secrets.token_hex(8)}.held"
        with _locked(self._folder / "folder.lock", fcntl.LOCK_EX), writing(marker):
            lock = _locked(marker, fcntl.LOCK_SH)
            weakref.finalize(self, lock.close)
            print(*(entry.path.stem for entry in entries), file=lock, flush=True)
            for entry in entries:
                with suppress(FileNotFoundError):  # A reader would take a new time for a new file.
                    os.utime(entry.path.with_suffix(".findings"))

    def evict(self) -> str | None:
        """Removes what no job holds: all joined files, and others past the limit, the longest unused first.

        It returns a warning if the jobs hold more than the limit.
        """
        remove_abandoned_scratch(self._folder)
        with _locked(self._folder / "folder.lock", fcntl.LOCK_EX), writing(self._folder):
            held = self._held()
            sizes = {
                path.stem: _size(path.with_suffix(".file"))
                for path in self._folder.glob("*.making")
            }
            total = sum(sizes.values())

            def last_use(name: str) -> float:
                notes = self._folder / f"{name}.findings"
                return (
                    notes.stat().st_mtime if notes.exists() and not name.startswith(_JOINED) else 0
                )

            for used_at, name in sorted((last_use(name), name) for name in sizes.keys() - held):
                if total > self._limit or not used_at:
                    total -= sizes[name]
                    for suffix in (".file", ".findings", ".making"):
                        (self._folder / f"{name}{suffix}").unlink(missing_ok=True)
        if total <= self._limit:
            return None
        return (
            f"Running jobs need {total / 2**30:,.3g} GB in {self._folder}, whose limit is "
            f"{self._limit / 2**30:,.3g} GB, so a later job may convert their logs again. Raise "
            f"{LIMIT_VARIABLE}."
        )

    def _held(self) -> set[str]:
        """Returns the names that running jobs hold, and removes the markers of those that have ended."""
        names = set()
        for marker in self._folder.glob("*.held"):
            try:
                with _locked(marker, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    marker.unlink()
            except BlockingIOError:
                names |= {marker.stem, *marker.read_text().split()}
        return names


def _limit_for(folder: Path) -> float:
    """Returns the cache's limit in bytes."""
    if not (stated := os.environ.get(LIMIT_VARIABLE)):
        return _SHARE_OF_THE_DISK * shutil.disk_usage(folder).total or math.inf
    with suppress(ValueError):
        if float(stated) >= 0:
            return float(stated) * 2**30
    raise DenseDemoError(
        f"{LIMIT_VARIABLE} takes a number of gigabytes, such as 500, not {stated!r}."
    )


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def _locked(path: Path, mode: int) -> IO[str]:
    """Returns the open file, with a lock that lasts until it is closed. filelock has no shared locks."""
    with writing(path):
        file = open(path, "a+")  # noqa: SIM115
    try:
        fcntl.flock(file, mode)
    except OSError:
        file.close()
        raise
    return file
