"""Turns a chain of deltas into one full checkpoint."""

from dataclasses import replace

from densedemo.checkpoint.format import folder, parts
from densedemo.checkpoint.format.manifest import TableInfo
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.errors import DenseDemoError
from densedemo.files import Location
from densedemo.runtime.folder_locks import lock_folder


def fold(checkpoint: Checkpoint, directory: Location) -> Location:
    """Writes a full copy of a checkpoint into a folder that has none yet, and returns its path."""
    _check_empty(directory)
    lock_folder(directory)
    _check_empty(directory)  # Whoever held the lock may have filled it.
    manifest = checkpoint.manifest
    names = [table.name for table in manifest.tables]
    medium = folder.medium_of(directory)
    unfinished = medium.begin(directory, manifest.step)
    try:
        pieces = []
        for rank in range(len(manifest.parts)):
            rows = ((0, piece) for piece in checkpoint.pieces([rank]))
            pieces += parts.write_parts(unfinished, [rank], names, rows)
        parts.write_arrays(unfinished, checkpoint.arrays())
        tables = list(map(_as_full, manifest.tables))
        notes = manifest.notes | {"folded_from": checkpoint.version}
        folded = replace(manifest, tables=tables, parts=pieces, notes=notes, parent=None)
        return folder.commit(unfinished, folded)
    finally:
        medium.abandon(unfinished)


def _check_empty(directory: Location) -> None:
    if folder.candidates(directory):
        raise DenseDemoError(f"{directory} holds a checkpoint already. Name a new folder.")


def _as_full(table: TableInfo) -> TableInfo:
    """Returns a table's entry without what only a delta has."""
    lifetimes = replace(table.lifetimes, cuts=[]) if table.lifetimes else None
    return replace(table, total_rows=None, lifetimes=lifetimes)
