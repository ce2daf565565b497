"""The cache of converted copies, through which jobs train straight from logs.

A shuffled batch takes rows from all over a log, which Parquet cannot serve and a data file can. So
one process on each host streams the log into the cache, and all read that copy. A copy stays while
a job holds it, and after that until some job wants other data. Only the user who made it can read
it.
"""

import fcntl
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from densedemo import console
from densedemo.data.format.datafile import ChecksummedFile, open_data_file
from densedemo.data.paths import expand
from densedemo.errors import DenseDemoError
from densedemo.files import private_cache_dir, remove_abandoned_scratch, staged, writing
from densedemo.hashing import salt


class CachedCopy:
    """The converted copy of some logs. Keep this object for as long as its `path` is read.

    Args:
        settings: all that decides how they are converted. Its `ascii` goes into the copy's name.
        write: converts them into the file that it is given.
    """

    def __init__(
        self, logs: Sequence[str], settings: object, write: Callable[[str], object]
    ) -> None:
        self._write = write
        versions = []
        for path in expand(logs):
            if not os.path.exists(path):
                raise DenseDemoError(f"{path} does not exist. Check the name.")
            status = os.stat(path)
            times = status.st_mtime_ns, status.st_ctime_ns
            versions.append((os.path.realpath(path), status.st_size, *times))
        folder = _folder()
        self.path = folder / f"{salt(repr(versions), ascii(settings)):016x}.file"
        with _locked(folder / "folder.lock", fcntl.LOCK_EX):
            lock = _locked(self.path.with_suffix(".held"), fcntl.LOCK_SH)
        weakref.finalize(self, lock.close)

    def make(self, wait: bool) -> None:
        """Converts the logs, unless a sound copy is there.

        Without `wait`, it leaves the work to a process that has begun it. With `wait`, it follows such
        a call, and so trusts a copy that it finds: one process has just checked or made it.
        """
        mode = fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)
        with suppress(BlockingIOError), _locked(self.path.with_suffix(".making"), mode):
            if self.path.exists() and not wait and not self._is_sound():
                console.warn(f"The cached copy {self.path} is damaged. Converting the logs again.")
                with writing(self.path):
                    self.path.unlink()
            if not self.path.exists():
                with staged(self.path) as temporary:
                    with suppress(OSError):  # some file systems have no permissions
                        temporary.chmod(0o600)
                    self._write(str(temporary))

    def _is_sound(self) -> bool:
        with suppress(DenseDemoError):
            if isinstance(file := open_data_file(str(self.path)), ChecksummedFile):
                file.verify()
                return True
        return False


def remove_unused() -> None:
    """Removes the copies that no job holds."""
    folder = _folder()
    remove_abandoned_scratch(folder)
    with _locked(folder / "folder.lock", fcntl.LOCK_EX):
        for marker in folder.glob("*.held"):
            with suppress(BlockingIOError), _locked(marker, fcntl.LOCK_EX | fcntl.LOCK_NB):
                for path in folder.glob(f"*{marker.stem}*"):
                    path.unlink()


def _folder() -> Path:
    try:
        return private_cache_dir("data")
    except OSError as error:
        raise DenseDemoError(
            f"cannot keep a copy of the logs in {error.filename}: {error.strerror}. Set "
            "DENSEDEMO_CACHE to a writable folder."
        ) from error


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
