"""Converts the pieces of a log side by side: on threads, or on the other ranks of an MPI job.

Arrow and NumPy work without the interpreter's lock, so threads use all cores. They also spare a user's
program the second import that new processes would make of it.
"""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from densedemo.data.converters.findings import Findings
from densedemo.data.converters.pieces import Piece, Progress
from densedemo.data.format.segments import Segment
from densedemo.data.schema import Schema

T = TypeVar("T")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Workers:
    """Who converts: so many threads of this process, or else the `ranks`. No result depends on it."""

    threads: int = field(default_factory=pa.cpu_count)
    ranks: Executor | None = None

    def each(
        self, work: Callable[[T, Progress], Result], items: Sequence[T], progress: Progress
    ) -> Iterator[Result]:
        """Yields the threads' results in order. Once the caller stops, they stop at their next chunk."""
        has_ended, reporting = threading.Event(), threading.Lock()

        def report(count: int) -> None:
            if has_ended.is_set():
                raise CancelledError
            with reporting:
                progress(count)

        threads = ThreadPoolExecutor(self.threads, "densedemo-converter")
        try:
            yield from threads.map(work, items, repeat(report))
        finally:
            has_ended.set()
            threads.shutdown(cancel_futures=True)

    def spool(
        self, pieces: Sequence[Piece], schema: Schema, folder: Path, progress: Progress
    ) -> Generator[tuple[Segment, Findings], None, None]:
        """Converts each piece into a file in the folder, and yields the results in order."""
        paths = [folder / f"piece-{number}" for number in range(len(pieces))]
        if self.ranks:
            yield from self.ranks.map(Piece.spool, pieces, repeat(schema), paths)
        else:
            yield from self.each(
                lambda i, report: pieces[i].spool(schema, paths[i], report),
                range(len(pieces)),
                progress,
            )
