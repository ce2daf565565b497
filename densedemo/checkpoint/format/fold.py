"""Turns a chain of deltas into one full checkpoint."""

from dataclasses import replace
from pathlib import Path

from densedemo.checkpoint.format import folder, parts
from densedemo.checkpoint.format.manifest import TableInfo
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.errors import DenseDemoError
from densedemo.runtime.folder_locks import lock_folder


def fold(checkpoint: Checkpoint, directory: Path) -> Path:
    """Writes it into a folder that has no checkpoints yet, one piece at a time."""
    _check_empty(directory)
    lock_folder(directory)
    _check_empty(directory)  # whoever held the lock may have filled it
    manifest, unfinished = checkpoint.manifest, folder.begin(directory)
    names = [table.name for table in manifest.tables]
    try:
        pieces = [
            parts.write_parts(
                unfinished, [rank], names, ((0, piece) for piece in checkpoint.pieces([rank]))
            )[0]
            for rank in range(len(manifest.parts))
        ]
        parts.write_arrays(unfinished, checkpoint.arrays())
        tables, notes = (
            list(map(_in_full, manifest.tables)),
            manifest.notes | {"folded_from": checkpoint.version},
        )
        return folder.commit(
            unfinished, replace(manifest, tables=tables, parts=pieces, notes=notes, parent=None)
        )
    finally:
        folder.abandon(unfinished)


def _check_empty(directory: Path) -> None:
    if folder.candidates(directory):
        raise DenseDemoError(f"{directory} holds a checkpoint already. Name a new folder.")


def _in_full(table: TableInfo) -> TableInfo:
    return replace(
        table, total_rows=None, lifetimes=table.lifetimes and replace(table.lifetimes, cuts=[])
    )
