"""Makes the cache's copies: of a log, part by part, and of a data file in an object store.

A shuffled batch takes rows from all over a log, which Parquet cannot serve and a data file can. Each
part is converted by itself, so that a new day costs only its own conversion. The parts are then joined,
at the speed of a copy, into the very file that `convert` would write.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from densedemo import __version__, console
from densedemo.data.converters.cache import Cache, CacheEntry
from densedemo.data.converters.conversion import schema_after, write_pieces
from densedemo.data.converters.findings import Findings
from densedemo.data.converters.pieces import Progress
from densedemo.data.converters.table import TableConversion
from densedemo.data.converters.workers import Workers
from densedemo.data.format import segments
from densedemo.data.format.header import read_header
from densedemo.data.sources.listing import LogFile
from densedemo.object_stores.paths import ObjectPath


class Copy(Protocol):
    """A data file that is to be in the cache. All processes call `share`, and then all call `finish`."""

    entry: CacheEntry

    def entries(self) -> list[CacheEntry]:
        """Returns `entry`, and all that it is made from."""

    def share(self, processes: int, announce: bool, on_progress: Callable[[], object]) -> None:
        """Does the work that no other of so many processes on this host has taken."""

    def finish(self, announce: bool, on_progress: Callable[[], object]) -> None:
        """Returns once the file is there."""


class DownloadedFile:
    """The copy of a data file in an object store."""

    def __init__(self, cache: Cache, place: ObjectPath, file: LogFile) -> None:
        self._place, self.entry = place, cache.entry(file.version)

    def entries(self) -> list[CacheEntry]:
        return [self.entry]

    def share(self, processes: int, announce: bool, on_progress: Callable[[], object]) -> None:
        self.entry.make(partial(self._download, on_progress), wait=False)

    def finish(self, announce: bool, on_progress: Callable[[], object]) -> None:
        self.entry.make(partial(self._download, on_progress))

    def _download(self, on_progress: Callable[[], object], path: Path) -> Findings:
        self._place.download(path, on_progress)
        return Findings()


class ConvertedLog:
    """The converted copy of a log. `settings` are all that decides it beside its schema and its files."""

    def __init__(self, cache: Cache, table: TableConversion, settings: object) -> None:
        self._table, self._schema = table, table.schema
        common = cache.entry(__version__, self._schema, settings).path.name
        self._parts = {
            file: cache.entry(common, replace(file, path="", identity=""), rest)
            for file, rest in table.conversion.filters.items()
        }
        parts = [part.path.name for part in self._parts.values()]
        self._is_joined = len(parts) > 1
        self.entry = cache.entry(parts, is_joined=True) if self._is_joined else self.entries()[0]

    def entries(self) -> list[CacheEntry]:
        return [*self._parts.values(), *([self.entry] if self._is_joined else [])]

    def share(self, processes: int, announce: bool, on_progress: Callable[[], object]) -> None:
        missing = [file for file, part in self._parts.items() if not part.path.exists()]
        if self.entry.path.exists() or not missing:
            return
        name = ", ".join(self._table.conversion.options.inputs)
        if announce:
            self._table.announce([self._table.conversion.first])
            if self._is_joined:
                console.info(
                    f"Converting {len(missing):,} of the {len(self._parts):,} files of {name}"
                )
        cores = Workers().threads
        outer, inner = Workers(-(-cores // processes)), Workers(-(-cores // len(missing)))

        def convert(file: LogFile, progress: Progress) -> bool:
            return self._parts[file].make(partial(self._convert, file, inner, progress), wait=False)

        size = sum(file.size for file in missing)
        with console.progress(size, "B", name) if announce else console.no_progress() as bar:

            def progress(count: int) -> None:
                bar.update(count)
                on_progress()

            list(outer.each(convert, missing, progress))

    def finish(self, announce: bool, on_progress: Callable[[], object]) -> None:
        write = self._join if self._is_joined else partial(self._convert, next(iter(self._parts)))
        self.entry.make(partial(write, Workers(), lambda _: on_progress()))
        findings = self.entry.findings()
        self._table.check(findings)
        if announce:
            self._table.conversion.warn(findings)

    def _convert(self, file: LogFile, workers: Workers, progress: Progress, path: Path) -> Findings:
        """Converts one part. What only the whole log can show is left for later."""
        conversion, findings, pieces = self._table.conversion, Findings(), []
        if source := conversion.open(file):
            pieces = conversion.pieces(source, self._table.parser_for(source), findings)
        write_pieces(path, self._schema, pieces, findings, workers, progress)
        return findings

    def _join(self, workers: Workers, progress: Progress, path: Path) -> Findings:
        def prepare(file: LogFile, report: Progress) -> tuple[segments.Segment, Findings]:
            part = self._parts[file]
            part.remove_if_damaged()
            part.make(partial(self._convert, file, Workers(1), report))
            report(0)
            with open(part.path, "rb") as stored:
                header = read_header(stored, str(part.path))
            return segments.Segment.of_file(part.path, header), part.findings()

        findings, converted = Findings(), []
        for segment, found in workers.each(prepare, list(self._parts), progress):
            converted.append(segment)
            findings.merge(found)
        self._table.check(findings)
        segments.join(path, self._schema, converted, schema_after(self._schema, findings), progress)
        return findings
