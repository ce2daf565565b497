"""A folder of checkpoints: listing them, adding one so that it appears whole, and removing one."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from densedemo.checkpoint.format.in_store import InStore
from densedemo.checkpoint.format.manifest import Manifest
from densedemo.checkpoint.format.names import BEST, is_step_name, order, step_of
from densedemo.checkpoint.format.on_disk import OnDisk
from densedemo.errors import DenseDemoError
from densedemo.files import Location, Name, locate, writing
from densedemo.object_stores.paths import ObjectPath

_Path = TypeVar("_Path")
_SECONDS_TO_APPEAR = 5  # A network file system shows a new file late.


class Medium(Protocol[_Path]):
    """What a file system and an object store each do in their own way."""

    def exists(self, path: _Path) -> bool: ...

    def is_folder(self, path: _Path) -> bool: ...

    def absence(self, path: _Path) -> str:
        """Returns the words for a path that does not exist."""

    def resolve(self, path: _Path) -> _Path:
        """Returns the absolute path, with links followed."""

    def is_checkpoint(self, path: _Path) -> bool:
        """Returns whether a path of any name is one checkpoint, which may be damaged."""

    def is_published(self, checkpoint: _Path) -> bool:
        """Returns whether a checkpoint has appeared, and its removal has not begun."""

    def published(self, folder: _Path) -> Sequence[_Path]: ...

    def new_probe(self, folder: _Path) -> _Path:
        """Makes a new, hidden folder in a locked one, after it has removed those that a killed job left."""

    def sees(self, probe: _Path) -> bool: ...

    def begin(self, folder: _Path, step: int) -> _Path:
        """Clears away what a killed job left, and returns where to write this step. No reader looks there."""

    def final_path(self, unfinished: _Path, step: int) -> _Path:
        """Returns the path that a checkpoint will have once it is published."""

    def publish(self, unfinished: _Path, final: _Path, manifest: bytes) -> None:
        """Writes the manifest, once all other files are synced, and makes all appear in one step."""

    def abandon(self, unfinished: _Path) -> None:
        """Removes a probe, or a checkpoint unless it has been published. It never raises."""

    def remove(self, checkpoint: _Path) -> None:
        """Hides a checkpoint in one step, so that nobody finds a part of it, and then deletes it."""

    def set_aside(self, damaged: _Path) -> None:
        """Keeps a damaged checkpoint for its owner to look at, where no job finds it."""

    def read_link(self, link: _Path) -> str | None:
        """Returns the name that a link holds. Anything else gives "", and nothing at all gives None."""

    def write_link(self, link: _Path, name: str) -> None: ...


def medium_of(path: Location) -> Medium[Any]:
    if isinstance(path, ObjectPath):
        return InStore()
    return OnDisk()


def named(name: Name) -> Location:
    """Returns the checkpoint or the folder that a user has named. A file system follows `best` by itself."""
    path = locate(name)
    if isinstance(path, ObjectPath) and path.name == BEST:
        return linked_best(path.parent) or path
    return path


def exists(path: Location) -> bool:
    return medium_of(path).exists(path)


def is_folder(path: Location) -> bool:
    return medium_of(path).is_folder(path)


def is_checkpoint(path: Location) -> bool:
    return medium_of(path).is_checkpoint(path)


def resolve(path: Location) -> Location:
    """Returns the absolute path, with links such as `best` followed."""
    resolved: Location = medium_of(path).resolve(path)
    return resolved


def checkpoints_in(folder: Location) -> list[Location]:
    """Returns a folder's checkpoints, newest first. They may be damaged."""
    return sorted(medium_of(folder).published(folder), key=order, reverse=True)


def candidates(path: Location) -> list[Location]:
    """Returns what a user may mean by a path: that checkpoint, or those of that folder, newest first."""
    return [path] if is_checkpoint(path) else checkpoints_in(path)


def newest(path: Location) -> Location:
    """Returns the first of `candidates`, and refuses a path that has none."""
    if not (paths := candidates(path)):
        raise none_found(path)
    return paths[0]


def none_found(path: Location) -> DenseDemoError:
    """Returns the error for a path without checkpoints."""
    medium = medium_of(path)
    fact = f"{path} holds no checkpoint" if medium.exists(path) else medium.absence(path)
    return DenseDemoError(f"{fact}. Name a --checkpoint_dir, or a step-* folder in one.")


def check_shared(probe: Location) -> None:
    """Refuses a folder of `new_probe` that this process, unlike the one that made it, cannot see or write."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    with writing(probe.parent):
        while not medium_of(probe).sees(probe):
            if time.monotonic() > deadline:
                raise DenseDemoError(
                    f"{probe.parent} is not the folder that worker 0 sees. Put checkpoints on "
                    "a file system that all hosts share, or in one object store."
                )
            time.sleep(0.1)
        (probe / secrets.token_hex(8)).write_bytes(b"writable")


def commit(unfinished: Location, manifest: Manifest, replaces: Location | None = None) -> Location:
    """Publishes a checkpoint whose other files are written, and returns its path.

    `replaces` is an earlier save of the same step, which is then removed. Any others stay.
    """
    medium = medium_of(unfinished)
    final: Location = medium.final_path(unfinished, manifest.step)
    is_replacing = replaces and replaces != final and medium.exists(replaces)  # It may be gone.
    medium.publish(unfinished, final, manifest.encode())
    if is_replacing:
        medium.remove(replaces)
    return final


def linked_best(folder: Location) -> Location | None:
    """Returns the checkpoint that the link `best` names, or a later save of its step that replaced it."""
    if not is_step_name(name := medium_of(folder).read_link(folder / BEST) or ""):
        return None
    saves = [path for path in checkpoints_in(folder) if step_of(path) == step_of(folder / name)]
    return folder / name if folder / name in saves else next(iter(saves), None)


def link_best(checkpoint: Location) -> None:
    """Points the link `best` at a checkpoint, unless a file of the user's has that name."""
    medium, link = medium_of(checkpoint), checkpoint.with_name(BEST)
    if (name := medium.read_link(link)) is None or is_step_name(name):
        medium.write_link(link, checkpoint.name)
