"""A folder of checkpoints in an object store, which can neither rename nor link.

A checkpoint's files are written under its final name, and it exists once its manifest does. So the
manifest is written last, and removed first. `folder.py` is the way in.
"""

import re
from contextlib import suppress

from densedemo.checkpoint.format import names, storage
from densedemo.checkpoint.format.manifest import ARRAYS, MANIFEST
from densedemo.errors import DenseDemoError
from densedemo.object_stores.paths import ObjectPath
from densedemo.runtime.folder_locks import confirm_lock

_SET_ASIDE = "damaged.json"  # the name that the manifest of a damaged checkpoint is given
_OURS = re.compile(rf"{ARRAYS}|rows-[0-9]+\.bin|\.densedemo-.*\.tmp")
_LONGEST_NAME = 64


class InStore:
    """The `Medium` of paths in an object store."""

    def exists(self, path: ObjectPath) -> bool:
        return path.exists()

    def is_folder(self, path: ObjectPath) -> bool:
        return path.is_dir()

    def absence(self, path: ObjectPath) -> str:
        return path.absence()

    def resolve(self, path: ObjectPath) -> ObjectPath:
        return path

    def is_checkpoint(self, path: ObjectPath) -> bool:
        return (path / MANIFEST).exists()

    is_published = is_checkpoint

    def published(self, folder: ObjectPath) -> list[ObjectPath]:
        return [step for step, files in _steps_in(folder).items() if MANIFEST in files]

    def new_probe(self, folder: ObjectPath) -> ObjectPath:
        for entry in folder.entries():
            if entry.path.name.startswith(names.HIDDEN):
                self.abandon(entry.path)
        probe = folder / names.hidden_name()
        (probe / "first").write_bytes(b"writable")
        return probe

    def sees(self, probe: ObjectPath) -> bool:
        return probe.exists()

    def begin(self, folder: ObjectPath, step: int) -> ObjectPath:
        """A job that was cut off may still be uploading rows, so no later save may take the same name.

        An unfinished checkpoint therefore stays as an empty folder until its step has been passed.
        """
        steps = _steps_in(folder)
        for leftover in (each for each in steps if all(map(_OURS.fullmatch, steps[each]))):
            confirm_lock(folder)
            leftover.remove_tree(keep_folder=names.step_of(leftover) >= step)
        confirm_lock(folder)
        unfinished = folder / names.next_name(step, steps)
        unfinished.mkdir()
        return unfinished

    def final_path(self, unfinished: ObjectPath, step: int) -> ObjectPath:
        return unfinished

    def publish(self, unfinished: ObjectPath, final: ObjectPath, manifest: bytes) -> None:
        confirm_lock(final.parent)
        (final / MANIFEST).write_bytes(manifest)

    def abandon(self, unfinished: ObjectPath) -> None:
        """What a failing store keeps is cleared away by the next save."""
        with suppress(DenseDemoError):
            confirm_lock(unfinished.parent)
            if not self.is_published(unfinished):
                unfinished.remove_tree()

    def remove(self, checkpoint: ObjectPath) -> None:
        confirm_lock(checkpoint.parent)
        (checkpoint / MANIFEST).unlink()
        checkpoint.remove_tree()

    def set_aside(self, damaged: ObjectPath) -> None:
        """Only the manifest gets another name, since moving the other files would copy them."""
        manifest = damaged / MANIFEST
        if entry := manifest.entry():
            (damaged / _SET_ASIDE).write_bytes(storage.read(manifest, 0, entry.size))
            manifest.unlink()

    def read_link(self, link: ObjectPath) -> str | None:
        """A link is a small file that holds the name."""
        if not (entry := link.entry()):
            return None
        if not entry.is_file or entry.size > _LONGEST_NAME:
            return ""
        return storage.read(link, 0, entry.size).decode(errors="replace")

    def write_link(self, link: ObjectPath, name: str) -> None:
        link.write_bytes(name.encode())


def _steps_in(folder: ObjectPath) -> dict[ObjectPath, set[str]]:
    """Returns all `step-*` folders, also those that are no checkpoint, with the files in each."""
    steps: dict[ObjectPath, set[str]] = {}
    if not any(names.is_step_name(entry.path.name) for entry in folder.entries()):
        return steps  # A mistaken name may stand for a whole bucket, which is not listed in depth.
    for entry in folder.entries(recursive=True):
        step, _, inside = str(entry.path.key.relative_to(folder.key)).partition("/")
        if names.is_step_name(step):
            steps.setdefault(folder / step, set()).update([inside] if entry.is_file else [])
    return steps
