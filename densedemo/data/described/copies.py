"""Converted copies of logs that are read as they are.

A shuffled batch takes rows from all over a log, which Parquet cannot serve and a data file can. So one
process on each host streams the log into the cache, and all read that copy. A copy stays while a job
holds it, and after that until some job wants other data.
"""

import fcntl
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from densedemo.data.paths import expand
from densedemo.errors import DenseDemoError
from densedemo.files import cache_dir, writing
from densedemo.hashing import salt


class Copy:
    """Keep it as long as its `path` is read."""

    def __init__(self, logs: Sequence[str], recipe: object, write: Callable[[str], object]) -> None:
        """`write` converts into the file that it is given, and `recipe` shows all that decides how."""
        paths, self._write = expand(logs), write
        for path in (path for path in paths if not os.path.exists(path)):
            raise DenseDemoError(f"{path} does not exist. Check the name.")
        found = [(os.path.realpath(path), os.stat(path)) for path in paths]
        versions = [
            (path, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in found
        ]
        folder = cache_dir("data")
        self.path = folder / f"{salt(repr(versions), ascii(recipe)):016x}.file"
        with _locked(folder / "folder.lock", fcntl.LOCK_EX):
            self._held = _locked(self.path.with_suffix(".held"), fcntl.LOCK_SH)

    def make(self, wait: bool) -> None:
        """Without `wait`, it leaves the work to a process that has begun it."""
        mode = fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)
        with suppress(BlockingIOError), _locked(self.path.with_suffix(".making"), mode):
            if not self.path.exists():
                self._write(str(self.path))

    def __del__(self) -> None:
        if hasattr(self, "_held"):
            self._held.close()


def remove_unused() -> None:
    folder = cache_dir("data")
    with _locked(folder / "folder.lock", fcntl.LOCK_EX):
        for marker in folder.glob("*.held"):
            with suppress(BlockingIOError), _locked(marker, fcntl.LOCK_EX | fcntl.LOCK_NB):
                for path in folder.glob(f"*{marker.stem}*"):
                    path.unlink()


def _locked(path: Path, mode: int) -> IO[str]:
    """filelock has no shared locks."""
    with writing(path):
        file = open(path, "a+")  # noqa: SIM115
    try:
        fcntl.flock(file, mode)
    except OSError:
        file.close()
        raise
    return file
