"""Decides whether a save can be a delta, and remembers what the next one would start from."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from densedemo.checkpoint.format.manifest import Parent
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.embedding.engine import Engine
from densedemo.embedding.store.protocol import DeltaWatermark
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.files import Location


@dataclass(frozen=True)
class Delta:
    """What a delta starts from: its parent, and for each table how it stood then and its cuts since."""

    parent: Parent
    watermarks: Sequence[DeltaWatermark]
    cuts: Sequence[list[list[int]]]


@dataclass(frozen=True)
class _Link:
    """How the tables stood at one save."""

    step: int
    # This is equal for saves of the same tables, both with or both without their state.
    contents: object
    watermarks: Sequence[DeltaWatermark]


class Chain:
    """The checkpoints that a model has added to a folder, from its last full one on."""

    def __init__(self) -> None:
        self._links: list[tuple[_Link, Parent]] = []
        self._unfinished: _Link | None = None

    def begin(
        self,
        engine: Engine,
        directory: Location,
        tables: Sequence[Table],
        with_state: bool,
        step: int,
        full_every: int,
    ) -> Delta | None:
        """A collective at the start of a save. It returns None if the save must be full."""
        # A step that is saved again replaces its checkpoint, which therefore cannot be a parent.
        self._links = [(link, saved) for link, saved in self._links if link.step < step]
        snapshots = engine.snapshots
        if full_every == 1 or not snapshots or moves_every_row(engine, tables):
            self._links, self._unfinished = [], None
            return None
        contents = list(map(weakref.ref, tables)), with_state
        watermarks = engine.comm.collectively(lambda: list(map(snapshots.watermark, tables)))
        self._unfinished = _Link(step, contents, watermarks)
        if 0 < len(self._links) < full_every and self._links[-1][0].contents == contents:
            last, parent = self._links[-1]
            cuts = list(map(snapshots.cuts_since, tables, last.watermarks))
            is_parent_there = not engine.comm.is_first or _is_there(directory, parent)
            if all(engine.comm.gather(lambda: is_parent_there and None not in cuts)):
                return Delta(parent, last.watermarks, [of_table or [] for of_table in cuts])
        self._links = []
        return None

    def complete(self, name: str, crc32: int) -> None:
        """Notes that the save which began last has become this checkpoint."""
        if self._unfinished:
            self._links.append((self._unfinished, Parent(name, crc32)))


def moves_every_row(engine: Engine, tables: Sequence[Table]) -> bool:
    """Returns whether each step changes all rows of some table, as exact Adam does."""
    rules = engine.catalog.rules
    return any(table in rules and rules[table].steps_every_row for table in tables)


def _is_there(directory: Location, parent: Parent) -> bool:
    try:
        return Checkpoint.open(directory / parent.name).manifest.crc32 == parent.crc32
    except DenseDemoError:
        return False
