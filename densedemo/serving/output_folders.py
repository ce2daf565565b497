"""Writes a folder of several files, such as an export, so that no reader takes a part for the whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from densedemo.errors import DenseDemoError
from densedemo.files import Name, locate, scratch_for, sync, writing
from densedemo.object_stores.leases import Lease
from densedemo.object_stores.paths import ObjectPath

_LEASE = ".lock"
UNFINISHED = ".unfinished"
# Readers go by these files: those of a SavedModel, and of an update.
_READ_FIRST = ("saved_model.pb", ".index")


@contextmanager
def staged_folder(name: Name) -> Iterator[Path]:
    """Yields the path of a folder to make, which becomes the new or empty folder `name` after the block."""
    if isinstance(target := locate(name), ObjectPath):
        with _staged_in_store(target) as unfinished:
            yield unfinished
        return
    target = Path(os.path.realpath(target))
    with writing(name):
        if target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise _exists_already(name)
    with scratch_for(name) as scratch:
        yield (unfinished := scratch / "folder")
        with writing(name):
            for part in (*unfinished.rglob("*"), unfinished):
                sync(part)
            unfinished.replace(target)


@contextmanager
def _staged_in_store(target: ObjectPath) -> Iterator[Path]:
    """Uploads the files that readers go by after all others. A killed upload may be done again."""
    marker = target / UNFINISHED
    # A server takes every folder under its base path for a version, so the lease lies beside this one.
    with Lease(target.with_name(f".{target.name}{_LEASE}"), target, "folder") as lease:
        held = [entry.path for entry in target.entries()]
        is_leftover = marker in held and not any(path.name.endswith(_READ_FIRST) for path in held)
        if (held and not is_leftover) or target.is_file():
            raise _exists_already(target)
        with scratch_for(target) as scratch:
            yield (unfinished := scratch / "folder")
            lease.confirm()
            if held:
                target.remove_tree()
            marker.write_bytes(b"densedemo has not finished writing this folder.\n")
            files = [path for path in unfinished.rglob("*") if path.is_file()]
            for path in sorted(
                files, key=lambda p: (p.parent == unfinished, p.name.endswith(_READ_FIRST))
            ):
                (target / path.relative_to(unfinished).as_posix()).upload(path)
            marker.unlink()


def _exists_already(name: Name) -> DenseDemoError:
    return DenseDemoError(f"{name} exists already. Name a new or empty folder.")
