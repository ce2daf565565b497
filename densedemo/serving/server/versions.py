"""Watches the base path, and keeps its newest sound version loaded, with all updates that follow from it."""

import gc
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from densedemo import console
from densedemo.data.paths import natural_order
from densedemo.errors import DenseDemoError
from densedemo.files import Location, scratch_for
from densedemo.object_stores.paths import ObjectPath, StoreError
from densedemo.runtime.host.allocator import release_free_memory
from densedemo.serving.manifest import Manifest, read_manifest
from densedemo.serving.output_folders import UNFINISHED
from densedemo.serving.server.model import Model

UPDATES = "updates"
_FILE = re.compile(rf"([0-9]{{1,18}}|{UPDATES}/[^./][^/]*)/(.+)", re.DOTALL)


@dataclass(frozen=True)
class Folder:
    """A version or an update as it is now. Once any of its files changes, it counts as another.

    Attributes:
        name: its path under the base path.
        files: each one's path in it, its size, and the time of its last change.
    """

    name: str
    files: frozenset[tuple[str, int, float]]

    @property
    def is_update(self) -> bool:
        return not self.name.isdecimal()


class Versions:
    """One thread calls `refresh` again and again, while others read the attributes.

    Attributes:
        model: the one that is served. It is replaced only by one that is ready.
        skipped: the folders that could not be used, each with the reason.
        waiting: the updates that are newer than the model, and do not follow from it.
        updates_applied: how many the server has applied in all.
    """

    def __init__(self, base: Location) -> None:
        self._base = base
        self.model: Model | None = None
        self.skipped: dict[Folder, str] = {}
        self.waiting: list[Folder] = []
        self.updates_applied = 0
        self._served: Folder | None = None
        self._applied: set[Folder] = set()
        self._manifests: dict[Folder, Manifest] = {}
        self._last_warnings: set[str] = set()
        self._replaced: list[weakref.ref[Model]] = []

    def refresh(self) -> None:
        """Looks for changes once. A base path that cannot be reached changes nothing."""
        try:
            folders = self._folders()
            self.skipped = {each: why for each, why in self.skipped.items() if each in folders}
            updates = self._read_updates([each for each in folders if each.is_update])
            self._load_newest([each for each in folders if not each.is_update], updates)
            if self.model:
                self._catch_up(self.model, self._applied, updates)
            warnings = self._gaps(updates)
        except (StoreError, OSError) as error:
            warnings = {f"{self._base} cannot be read, so nothing is loaded for now: {error}"}
        for warning in sorted(warnings - self._last_warnings):
            console.warn(warning)
        self._last_warnings = warnings
        self._free_replaced()

    def _load_newest(self, versions: list[Folder], updates: dict[Folder, Manifest]) -> None:
        for folder in sorted(versions, key=lambda each: int(each.name), reverse=True):
            if folder == self._served:
                return
            if folder in self.skipped:
                if self._served and folder.name == self._served.name:
                    return  # The version in memory is still sound.
                continue
            console.info(f"Loading {self._base / folder.name}")
            with self._skipping(folder), self._on_disk(folder) as path:
                model, applied = Model(int(folder.name), path), set[Folder]()
                self._catch_up(model, applied, updates)  # No client may see it go back in time.
                self._replaced += [weakref.ref(self.model)] if self.model else []
                self.model, self._served, self._applied = model, folder, applied
                state = f", which is {model.manifest.state}" if model.manifest else ""
                console.info(f"Serving version {model.version}{state}")
                return
            if self._served and folder.name == self._served.name:
                return

    def _catch_up(
        self, model: Model, applied: set[Folder], updates: dict[Folder, Manifest]
    ) -> None:
        """Applies each update that follows from the model's state once. Of several, it takes the first."""
        for folder in applied - updates.keys():
            console.warn(
                f"{self._base / folder.name} has gone or changed. It stays applied until a restart."
            )
            applied.remove(folder)
        following = defaultdict(list)
        for folder in updates:
            if folder not in applied and folder not in self.skipped:
                following[updates[folder].since].append(folder)
        while model.manifest and following[model.manifest.state]:
            folder = following[model.manifest.state].pop(0)
            with self._skipping(folder), self._on_disk(folder) as path:
                model.update(path, updates[folder])
                applied.add(folder)
                self.updates_applied += 1
                console.info(f"Updated version {model.version} to {updates[folder].state}")

    def _read_updates(self, folders: list[Folder]) -> dict[Folder, Manifest]:
        """Returns the manifests of the updates, in the natural order of their names."""
        manifests = {}
        for folder in sorted(folders, key=lambda each: natural_order(each.name)):
            if folder in self._manifests:
                manifests[folder] = self._manifests[folder]
            elif folder not in self.skipped:
                with self._skipping(folder):
                    if not (
                        (manifest := read_manifest(self._base / folder.name)) and manifest.since
                    ):
                        raise DenseDemoError("it is not what `densedemo export --since` writes")
                    manifests[folder] = manifest
        self._manifests = manifests
        return manifests

    def _gaps(self, updates: dict[Folder, Manifest]) -> set[str]:
        """Returns a warning for what the server is waiting for."""
        if not self.model:
            return {
                f"{self._base} has no version to serve yet. Export one into {self._base / '1'}."
            }
        if not (served := self.model.manifest):
            warning = (
                "The served version has no manifest, and so takes no updates. Export it afresh."
            )
            self.waiting = list(updates)
            return {warning} if updates else set()
        later = (each for each in updates if updates[each].step > served.step)
        self.waiting = [each for each in later if each not in self.skipped]
        return {
            f"{self._base / each.name} waits: it follows {updates[each].since}, and the model is "
            f"{served.state}. An update before it is missing, or it has another --quantize or --tables."
            for each in self.waiting[:1]
        }

    @contextmanager
    def _skipping(self, folder: Folder) -> Iterator[None]:
        """Reports a folder that the block cannot use, and passes over it until its files change."""
        try:
            yield
        except StoreError:
            raise
        # Nothing in a folder may end the server, which would meet it again.
        except Exception as error:
            reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            self.skipped = self.skipped | {folder: reason}
            console.warn(f"Skipped {self._base / folder.name}: {self.skipped[folder]}.")

    @contextmanager
    def _on_disk(self, folder: Folder) -> Iterator[Path]:
        """Yields the folder, or a copy of one in an object store. Files that are mapped outlast the copy."""
        if isinstance(place := self._base / folder.name, Path):
            yield place
            return
        with scratch_for(place) as copy:
            for name, _, _ in folder.files:
                if ".." in name.split("/"):
                    raise DenseDemoError(f"{name} is no name of a file")
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (place / name).download(copy / name)
            yield copy

    def _folders(self) -> set[Folder]:
        files = defaultdict(set)
        for path, size, changed in _files_under(self._base):
            if match := _FILE.fullmatch(path):
                files[match[1]].add((match[2], size, changed))
        return {
            Folder(name, frozenset(inside))
            for name, inside in files.items()
            if not any(path == UNFINISHED for path, _, _ in inside)
        }

    def _free_replaced(self) -> None:
        """A graph is full of cycles, as is a failed request that holds a model. Both need the collector."""
        if self._replaced:
            gc.collect()
            self._replaced = [model for model in self._replaced if model()]
            release_free_memory()


def _files_under(base: Location) -> Iterator[tuple[str, int, float]]:
    if isinstance(base, ObjectPath):
        for entry in base.entries(recursive=True):
            if entry.is_file:
                yield str(entry.path.key.relative_to(base.key)), entry.size, entry.modified
        return

    unreadable: list[str] = []

    def unless_gone(error: OSError) -> None:
        """A folder that cannot be listed must not look as if it had been removed."""
        path = os.path.relpath(error.filename, base)
        if path == "." or (path == UPDATES and not isinstance(error, FileNotFoundError)):
            raise error
        unreadable.extend([] if isinstance(error, FileNotFoundError) else [f"{path}/?"])

    for folder, inner, names in os.walk(base, onerror=unless_gone, followlinks=True):
        is_top = folder == str(base)
        inner[:] = [
            n for n in inner if _FILE.fullmatch(f"{n}/x/x") or not (is_top or n.startswith("."))
        ]
        for name in names:
            with suppress(FileNotFoundError, PermissionError):
                status = os.stat(path := os.path.join(folder, name))
                yield os.path.relpath(path, base), status.st_size, status.st_mtime
    yield from ((path, 0, 0) for path in unreadable)
