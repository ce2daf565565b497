"""A folder of checkpoints on a file system, where each change is one rename. `folder.py` is the way in."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from densedemo.checkpoint.format import names, storage
from densedemo.checkpoint.format.manifest import ARRAYS, MANIFEST
from densedemo.files import sync, writing


class OnDisk:
    """The `Medium` of paths on a file system."""

    def exists(self, path: Path) -> bool:
        return os.path.exists(path)

    def is_folder(self, path: Path) -> bool:
        return os.path.isdir(path)

    def absence(self, path: Path) -> str:
        return f"{path} does not exist"

    def resolve(self, path: Path) -> Path:
        return Path(os.path.realpath(path))

    def is_checkpoint(self, path: Path) -> bool:
        return self.exists(path / MANIFEST) or self.exists(path / ARRAYS)

    def is_published(self, checkpoint: Path) -> bool:
        return os.path.lexists(checkpoint)

    def published(self, folder: Path) -> list[Path]:
        try:
            return [path for path in folder.iterdir() if names.is_step_name(path.name)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise storage.unreadable(folder, error) from error

    def new_probe(self, folder: Path) -> Path:
        probe = folder / names.hidden_name()
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for leftover in folder.glob(f"{names.HIDDEN}*"):
                self.abandon(leftover)
            probe.mkdir()
        return probe

    def sees(self, probe: Path) -> bool:
        """A network file system remembers that a name was missing, until its folder is listed."""
        return probe.parent.is_dir() and probe.name in os.listdir(probe.parent)

    def begin(self, folder: Path, step: int) -> Path:
        return self.new_probe(folder)

    def final_path(self, unfinished: Path, step: int) -> Path:
        return unfinished.with_name(names.next_name(step, self.published(unfinished.parent)))

    def publish(self, unfinished: Path, final: Path, manifest: bytes) -> None:
        with writing(final):
            (unfinished / MANIFEST).write_bytes(manifest)
            sync(unfinished / MANIFEST)
            sync(unfinished)
            unfinished.rename(final)
            sync(final.parent)

    def abandon(self, unfinished: Path) -> None:
        shutil.rmtree(unfinished, ignore_errors=True)

    def remove(self, checkpoint: Path) -> None:
        with writing(checkpoint.parent):
            self.abandon(checkpoint.rename(checkpoint.with_name(names.hidden_name())))

    def set_aside(self, damaged: Path) -> None:
        with writing(damaged), suppress(FileNotFoundError):
            damaged.rename(damaged.with_name(f"damaged-{damaged.name}-{secrets.token_hex(2)}"))

    def read_link(self, link: Path) -> str | None:
        if not os.path.lexists(link):
            return None
        return link.readlink().name if link.is_symlink() else ""

    def write_link(self, link: Path, name: str) -> None:
        with suppress(OSError):  # Some file systems have no links.
            new_link = link.with_name(names.hidden_name())
            new_link.symlink_to(name)
            new_link.replace(link)
