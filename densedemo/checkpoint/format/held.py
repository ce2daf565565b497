"""Reads a checkpoint that a running job may prune at any moment.

A file that is open can still be read after it has been removed. So all files are opened at once,
which needs no right to write to their folder, and no help from the job. An object store keeps nothing for
a reader, who can only be told that the checkpoint is gone.
"""

import errno
import resource
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.checkpoint.format.storage import unreadable
from densedemo.errors import DenseDemoError
from densedemo.files import Location, Name, locate
from densedemo.object_stores.paths import ObjectPath
from densedemo.runtime.group import ProcessGroup

_ATTEMPTS = 20


@contextmanager
def held(name: Name, comm: ProcessGroup | None = None) -> Iterator[Checkpoint]:
    """Yields the checkpoint of this name, or the newest in this folder. It stays readable in the block.

    With `comm` it is a collective, and all processes hold the same checkpoint.
    """
    gather = comm.gather if comm else lambda function: [function()]
    for _ in range(_ATTEMPTS):
        path = locate(gather(lambda: str(folder.newest(folder.named(name))))[0])
        with ExitStack() as stack:
            opened: list[Checkpoint] = []
            if all(gather(partial(_try_to_hold, path, stack, opened))):
                yield opened[0]
                return
    raise _removed(locate(name))


def _try_to_hold(path: Location, stack: ExitStack, opened: list[Checkpoint]) -> bool:
    """Opens all files of a checkpoint, and adds it to `opened`. Returns False if it was removed meanwhile."""
    target = folder.resolve(path)  # `best` is a link, which the job moves on.
    try:
        chain = Checkpoint.open(path).chain
        _allow_open_files(sum(len(link.manifest.parts) + 1 for link in chain))
        links: tuple[Checkpoint, ...] = ()
        for link in reversed(chain):
            files = {}
            if not isinstance(link.path, ObjectPath):
                files = {
                    name: _open(link.path / name, stack) for name in link.manifest.file_sizes()
                }
            links = (_HeldCheckpoint(link.path, link.manifest, links, files), *links)
    except DenseDemoError:
        if folder.resolve(path) == target and folder.medium_of(path).is_published(path):
            raise
        return False
    opened.append(links[0])
    return folder.resolve(path) == target


def _allow_open_files(count: int) -> None:
    """Raises the soft limit on open files, which a long chain of deltas from many workers may exceed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 4 * count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _open(path: Location, stack: ExitStack) -> BinaryIO:
    try:
        return stack.enter_context(path.open("rb"))
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise DenseDemoError(
                f"{path.parent} and its parents have more files than may be open at once. Join them "
                "with `densedemo fold`, or raise `ulimit -n`."
            ) from error
        raise unreadable(path, error) from error


def _removed(path: Location) -> DenseDemoError:
    return DenseDemoError(
        f"a running job removed {path} while it was being read. Try again, or give the job a larger "
        "--keep_checkpoints."
    )


@dataclass(frozen=True)
class _HeldCheckpoint(Checkpoint):
    """A checkpoint that reads from files which are open already, unless it is in an object store."""

    files: Mapping[str, BinaryIO] = field(default_factory=dict, compare=False)

    def _read(self, name: str, offset: int, length: int) -> bytes:
        if not self.files:
            try:
                return super()._read(name, offset, length)
            except DenseDemoError as error:
                if isinstance(error.__cause__, FileNotFoundError):
                    raise _removed(self.path) from error
                raise
        try:
            self.files[name].seek(offset)
            return self.files[name].read(length)
        except OSError as error:
            if error.errno == errno.ESTALE:  # NFS does not know of other hosts' open files.
                raise _removed(self.path) from error
            raise unreadable(self.path / name, error) from error
