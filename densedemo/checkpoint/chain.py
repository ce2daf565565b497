"""Decides whether a save can be a delta, and remembers what the next one would start from."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from densedemo.checkpoint.format.manifest import Parent
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.embedding.engine import Engine
from densedemo.embedding.store.protocol import DeltaWatermark
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError


@dataclass(frozen=True)
class Delta:
    parent: Parent
    baselines: Sequence[DeltaWatermark]  # by table, as are the cuts
    cuts: Sequence[list[list[int]]]


@dataclass(frozen=True)
class _Link:
    path: Path
    crc32: int
    step: int
    contents: object  # which tables, and whether with their state
    baselines: Sequence[DeltaWatermark]


class Chain:
    """The checkpoints that this job has added to a folder, since its last full one."""

    def __init__(self) -> None:
        self._links: list[_Link] = []
        self._next: tuple[int, object, list[DeltaWatermark]] | None = None

    def begin(
        self, engine: Engine, tables: Sequence[Table], with_state: bool, step: int, full_every: int
    ) -> Delta | None:
        """A collective, at the start of a save. None says that it must be full."""
        self._links = [
            link for link in self._links if link.step < step
        ]  # saved again, a step is replaced
        if full_every == 1 or moves_every_row(engine, tables):
            self._links, self._next = [], None
            return None
        contents = list(map(weakref.ref, tables)), with_state
        snapshots = engine.snapshots
        assert snapshots
        self._next = (
            step,
            contents,
            engine.comm.collectively(lambda: list(map(snapshots.watermark, tables))),
        )
        if 0 < len(self._links) < full_every and (last := self._links[-1]).contents == contents:
            cuts = list(map(snapshots.cuts_since, tables, last.baselines))
            if all(
                engine.comm.gather(
                    lambda: None not in cuts and (not engine.comm.is_first or _is_there(last))
                )
            ):
                return Delta(
                    Parent(last.path.name, last.crc32),
                    last.baselines,
                    [each or [] for each in cuts],
                )
        self._links = []
        return None

    def complete(self, path: Path, crc32: int) -> None:
        if self._next:
            self._links.append(_Link(path, crc32, *self._next))


def moves_every_row(engine: Engine, tables: Sequence[Table]) -> bool:
    """Exact Adam does, in each step."""
    return any(
        table in engine.catalog.rules and engine.catalog.rules[table].name == "adam"
        for table in tables
    )


def _is_there(link: _Link) -> bool:
    try:
        return Checkpoint.open(link.path).manifest.crc32 == link.crc32
    except DenseDemoError:
        return False
