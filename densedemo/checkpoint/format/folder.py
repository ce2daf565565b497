"""A folder of checkpoints: listing them, adding one so that it appears whole, and removing one."""

import os
import re
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path

from densedemo.checkpoint.format import storage
from densedemo.checkpoint.format.manifest import ARRAYS, MANIFEST, Manifest
from densedemo.errors import DenseDemoError
from densedemo.files import sync, writing

BEST = "best"
_NAME = re.compile(r"step-([0-9]+)(?:\.([0-9]+))?")
_UNFINISHED = ".unfinished-"
_SECONDS_TO_APPEAR = 5  # A network file system shows a new file late.

exists = os.path.exists
is_folder = os.path.isdir


def resolve(path: Path) -> Path:
    """Returns the absolute path, with links such as `best` followed."""
    return Path(os.path.realpath(path))


def has_step_name(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name))


def step_of(checkpoint: Path) -> int:
    return order(checkpoint)[0]


def order(checkpoint: Path) -> tuple[int, int]:
    """Returns what checkpoints sort by: the step, and how often that step was saved before."""
    match = _NAME.fullmatch(checkpoint.name)
    assert match
    return int(match[1]), int(match[2] or 0)


def checkpoints_in(folder: Path) -> list[Path]:
    """Returns a folder's checkpoints, newest first. They may be damaged."""
    try:
        paths = [path for path in folder.iterdir() if has_step_name(path)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise storage.unreadable(folder, error) from error
    return sorted(paths, key=order, reverse=True)


def is_checkpoint(path: Path) -> bool:
    return exists(path / MANIFEST) or exists(path / ARRAYS)


def candidates(path: Path) -> list[Path]:
    """Returns what a user may mean by a path: that checkpoint, or those of that folder, newest first."""
    return [path] if is_checkpoint(path) else checkpoints_in(path)


def newest(path: Path) -> Path:
    """Returns the first of `candidates`, and refuses a path that has none."""
    if not (paths := candidates(path)):
        raise none_found(path)
    return paths[0]


def none_found(path: Path) -> DenseDemoError:
    """Returns the error for a path without checkpoints."""
    what = "holds no checkpoint" if exists(path) else "does not exist"
    return DenseDemoError(f"{path} {what}. Name a --checkpoint_dir, or a step-* folder in one.")


def begin(folder: Path) -> Path:
    """Clears away what a killed job left, and returns a new, hidden folder to write into."""
    unfinished = _hidden_name(folder)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for leftover in folder.glob(f"{_UNFINISHED}*"):
            abandon(leftover)
        unfinished.mkdir()
    return unfinished


def check_shared(unfinished: Path) -> None:
    """Refuses a folder of `begin` that this process, unlike the one that made it, cannot see or write."""
    folder = unfinished.parent
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    with writing(folder):
        while not (folder.is_dir() and unfinished.name in os.listdir(folder)):
            if time.monotonic() > deadline:
                raise DenseDemoError(
                    f"{folder} is not the folder that worker 0 sees. Put checkpoints on "
                    "a file system that all hosts share."
                )
            time.sleep(0.1)
        (unfinished / secrets.token_hex(8)).write_text("writable")


def abandon(unfinished: Path) -> None:
    shutil.rmtree(unfinished, ignore_errors=True)


def path_for(folder: Path, step: int) -> Path:
    """Returns the path of the next checkpoint of a step.

    A step that is saved again gets a new name, so that there is never a moment without it.
    """
    name = f"step-{step:09d}"
    if earlier := _saves_of(folder, step):
        name += f".{order(earlier[0])[1] + 1}"
    return folder / name


def commit(unfinished: Path, manifest: Manifest, replaces: Path | None = None) -> Path:
    """Writes the manifest, once all other files are synced, and publishes the checkpoint by one rename.

    `replaces` is an earlier save of the same step, which is then removed. Any others stay.
    """
    folder = unfinished.parent
    final = path_for(folder, manifest.step)
    if replaces and not exists(replaces):  # It is gone, and the new one may get its name.
        replaces = None
    with writing(final):
        (unfinished / MANIFEST).write_bytes(manifest.encode())
        sync(unfinished / MANIFEST)
        sync(unfinished)
        unfinished.rename(final)
        sync(folder)
    if replaces:
        remove(replaces)
    return final


def remove(checkpoint: Path) -> None:
    """Hides a checkpoint by one rename, so that nobody finds a part of it, and then deletes it."""
    with writing(checkpoint.parent):
        abandon(checkpoint.rename(_hidden_name(checkpoint.parent)))


def set_aside(damaged: Path) -> None:
    """Keeps a damaged checkpoint for its owner to look at, under a name by which no job finds it."""
    with writing(damaged), suppress(FileNotFoundError):
        damaged.rename(damaged.with_name(f"damaged-{damaged.name}-{secrets.token_hex(2)}"))


def linked_best(folder: Path) -> Path | None:
    """Returns the checkpoint that the link `best` names, or a later save of its step that replaced it."""
    if not _is_link_to_a_step(folder / BEST):
        return None
    best = folder / (folder / BEST).readlink().name
    return best if exists(best) else next(iter(_saves_of(folder, step_of(best))), None)


def link_best(checkpoint: Path) -> None:
    """Points the link `best` at a checkpoint, unless a file of the user's has that name."""
    link = checkpoint.with_name(BEST)
    if _is_link_to_a_step(link) or not os.path.lexists(link):
        with suppress(OSError):  # Some file systems have no links.
            new_link = _hidden_name(checkpoint.parent)
            new_link.symlink_to(checkpoint.name)
            new_link.replace(link)


def _is_link_to_a_step(path: Path) -> bool:
    return path.is_symlink() and has_step_name(path.readlink())


def _saves_of(folder: Path, step: int) -> list[Path]:
    return [path for path in checkpoints_in(folder) if step_of(path) == step]


def _hidden_name(folder: Path) -> Path:
    return folder / f"{_UNFINISHED}{secrets.token_hex(6)}"
