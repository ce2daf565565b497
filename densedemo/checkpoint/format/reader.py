"""Reads a checkpoint, with one piece in memory at a time. A delta reads like a full checkpoint."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from densedemo.arrays import Array
from densedemo.checkpoint.format import deltas, folder, storage
from densedemo.checkpoint.format.manifest import ARRAYS, Manifest, part_name, read_manifest
from densedemo.checkpoint.format.parts import StoredRows, decode_piece
from densedemo.checkpoint.format.storage import DamagedError
from densedemo.files import Location

_JOINED_BYTES = 24 << 20  # The pieces of deltas are joined up to this size.


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose manifest is sound. Each piece is checked as it is read."""

    path: Location
    manifest: Manifest
    parents: tuple["Checkpoint", ...] = ()  # of a delta, back to a full checkpoint

    @classmethod
    def open(cls, path: Location) -> "Checkpoint":
        """Reads and checks the manifests of a checkpoint and of its parents."""
        chain: tuple[Checkpoint, ...] = ()
        for place, manifest in reversed(_manifests_of_chain(path).items()):
            chain = (cls(place, manifest, chain), *chain)
        stored = Counter[int]()
        for link in chain:
            for piece in link.manifest.pieces:
                stored[piece.table] += piece.rows
        for number, table in enumerate(chain[0].manifest.tables):
            if (table.total_rows or 0) > stored[number]:
                raise DamagedError(path, f"claims more rows of {table.name!r} than its files have")
        return chain[0]

    @property
    def chain(self) -> tuple["Checkpoint", ...]:
        return (self, *self.parents)

    @property
    def version(self) -> str:
        """A name for its contents, which folding does not change."""
        manifest = self.manifest
        return manifest.notes.get("folded_from") or f"step {manifest.step} ({manifest.crc32:08x})"

    def arrays(self, prefix: str = "") -> Iterator[tuple[str, Array]]:
        """Yields the arrays whose names start with `prefix`, each with the rest of its name."""
        offset = 0
        for info in self.manifest.arrays:
            if info.name.startswith(prefix):
                data = self._read_checked(ARRAYS, offset, info.bytes, info.crc32)
                array = np.frombuffer(data, np.dtype(info.dtype).newbyteorder("<"))
                yield info.name.removeprefix(prefix), array.reshape(info.shape)
            offset += info.bytes

    def rows(
        self, parts: Iterable[int] | None = None, only: Container[int] | None = None
    ) -> Iterator[tuple[int, Array, list[Array]]]:
        """Yields the table's number, the keys and the matrices of each of `pieces` that has rows.

        If all parts are read, it ends by checking that a delta has as many rows as it claims.
        """
        counts = Counter[int]()
        for piece in self.pieces(parts, only):
            if piece.matrices:
                counts[piece.table] += len(piece.keys)
                yield piece.table, piece.keys, piece.matrices
        if parts is not None:
            return
        for number, table in enumerate(self.manifest.tables):
            if (only is None or number in only) and table.total_rows not in (None, counts[number]):
                claim = f"claims {table.total_rows:,} rows of {table.name!r}"
                raise DamagedError(self.path, f"{claim}, and has {counts[number]:,}")

    def pieces(
        self, parts: Iterable[int] | None = None, only: Container[int] | None = None
    ) -> Iterator[StoredRows]:
        """Yields what these workers saved of the tables with these numbers. Both default to all."""
        read = self._pieces_of_chain if self.parents else self._pieces_in_file
        for rank in range(len(self.manifest.parts)) if parts is None else parts:
            yield from read(rank, only)

    def key_range(self, table: int) -> list[int]:
        """Returns a lower and an upper bound on a table's keys, or an empty list if it has none."""
        pieces = [piece for link in self.chain for piece in link.manifest.pieces_of(table)]
        if not pieces:
            return []
        return [min(p.smallest_key for p in pieces), max(p.largest_key for p in pieces)]

    def verify(self, index: int = 0, count: int = 1) -> None:
        """Checks every checksum in one of `count` equal shares of the files."""
        if index == 0:
            for _ in self.arrays():
                pass
        for link in self.chain:
            for rank in range(index, len(self.manifest.parts), count):
                for _ in link._pieces_in_file(rank, None):
                    pass

    def _pieces_of_chain(self, rank: int, only: Container[int] | None) -> Iterator[StoredRows]:
        """Yields one worker's rows as a full save would have them, in a few large pieces."""
        newest: dict[int, deltas.NewestRows] = defaultdict(deltas.NewestRows)
        later_cuts: dict[int, list[deltas.Cut]] = defaultdict(list)
        waiting_bytes = 0
        for link in self.chain:
            for piece in link._pieces_in_file(rank, only):
                if not piece.matrices:
                    if link is self:  # Each link has all the keys that wait for admission.
                        yield piece
                    continue
                number, keys, matrices, stats = piece
                table = self.manifest.tables[number]
                alive = np.ones(len(keys), bool)
                if stats is not None and link is not self:
                    alive, stats = deltas.replay(table, later_cuts[number], keys, stats)
                rows = StoredRows(number, keys, matrices, stats)
                if not link.parents:
                    yield from newest[number].filter_oldest(rows, alive)
                    continue
                size = len(keys) * table.row_bytes
                if waiting_bytes + size > _JOINED_BYTES:
                    waiting_bytes = 0
                    for kept in newest.values():
                        yield from kept.flush()
                newest[number].add(rows, alive)
                waiting_bytes += size
            for number, table in enumerate(link.manifest.tables):
                if table.lifetimes and table.lifetimes.cuts:
                    later_cuts[number] = deltas.condense(
                        [*table.lifetimes.cuts, *later_cuts[number]]
                    )
        for kept in newest.values():
            yield from kept.flush()

    def _pieces_in_file(self, rank: int, only: Container[int] | None) -> Iterator[StoredRows]:
        offset = 0
        for piece in self.manifest.parts[rank]:
            size = self.manifest.bytes_of(piece)
            if only is None or piece.table in only:
                data = self._read_checked(part_name(rank), offset, size, piece.crc32)
                yield decode_piece(data, piece, self.manifest.tables[piece.table])
            offset += size

    def _read_checked(self, name: str, offset: int, length: int, crc32: int) -> bytes:
        data = self._read(name, offset, length)
        if len(data) != length or zlib.crc32(data) != crc32:
            where = f"bytes {offset:,} to {offset + length:,}"
            raise DamagedError(self.path / name, f"fails its checksum in {where}")
        return data

    def _read(self, name: str, offset: int, length: int) -> bytes:
        return storage.read(self.path / name, offset, length)


def _manifests_of_chain(path: Location) -> dict[Location, Manifest]:
    """Returns the manifests of a checkpoint and of its parents, newest first."""
    newest = manifest = read_manifest(path)
    manifests = {path: newest}
    resolved = folder.resolve(path)
    while parent := manifest.parent:
        place = resolved.with_name(parent.name)
        if not folder.is_folder(place):
            raise DamagedError(
                path, f"is a delta, and needs {parent.name} beside it (`densedemo fold` joins them)"
            )
        manifest = read_manifest(place)
        is_circle = place in manifests
        if manifest.crc32 != parent.crc32 or _layout(manifest) != _layout(newest) or is_circle:
            raise DamagedError(path, f"is a delta of another {parent.name} than the one beside it")
        manifests[place] = manifest
    return manifests


def _layout(manifest: Manifest) -> object:
    """Returns what all links of a chain must have in common."""
    return len(manifest.parts), [(t.name, t.widths, bool(t.lifetimes)) for t in manifest.tables]
