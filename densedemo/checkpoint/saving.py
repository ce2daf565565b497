"""Writes one checkpoint. Each worker writes its own rows, and the first process all the rest."""

import atexit
import datetime
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import keras
import numpy as np

from densedemo import __version__
from densedemo.checkpoint import state, vocabularies
from densedemo.checkpoint.chain import Delta
from densedemo.checkpoint.format import folder, parts
from densedemo.checkpoint.format.manifest import (
    ArrayInfo,
    Lifetimes,
    Manifest,
    Piece,
    TableInfo,
    read_manifest,
)
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import current
from densedemo.embedding.engine import Engine, rows_to_save, table_histories
from densedemo.embedding.store.protocol import SavedPieces, TableHistory
from densedemo.embedding.table import Initializer, Table
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime import exits, watchdog
from densedemo.training.optimizer import Optimizer

Arrays = Iterable[tuple[str, np.ndarray]]


@dataclass(frozen=True)
class Contents:
    """What a checkpoint is to hold."""

    model: keras.Model
    optimizer: Optimizer | None
    step: int
    notes: Mapping[str, Any]
    data_arrays: Mapping[str, np.ndarray]
    delta: Delta | None = None
    replaces: Path | None = None  # an earlier save of the same step

    def manifest(self, engine: Engine) -> Manifest:
        """A collective. It has no pieces and arrays yet."""
        tables, optimizer = tables_of(self.model.weights), self.optimizer
        histories = table_histories(engine, tables)
        infos = [self._info(engine, table, histories[i], i) for i, table in enumerate(tables)]
        created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        notes = {
            "created": created,
            "densedemo": __version__,
            **self.notes,
            **_streams(engine, tables),
        }
        rule, parent = (
            optimizer.rule.name if optimizer else None,
            self.delta.parent if self.delta else None,
        )
        return Manifest(self.step, engine.seed, rule, infos, [], [], notes, parent=parent)

    def arrays(self) -> Arrays:
        """A collective. Variables are read as the result is iterated."""
        groups = state.variable_groups(self.model, self.optimizer).items()
        variables = {f"{group}/{name}": v for group, named in groups for name, v in named.items()}
        others = {f"data/{name}": array for name, array in self.data_arrays.items()}
        others |= vocabularies.arrays_of(self.model)
        if self.optimizer and self.optimizer.accumulator:
            others |= {
                f"accumulated/{n}": a for n, a in self.optimizer.accumulator.read_rows().items()
            }
        return chain(
            ((name, np.asarray(v.numpy())) for name, v in variables.items()), others.items()
        )

    def _info(self, engine: Engine, table: Table, history: TableHistory, number: int) -> TableInfo:
        info = state.table_info(
            engine, table, engine.catalog.state_of(table) if self.optimizer else {}
        )
        info = replace(info, clock=history.clock, total_rows=history.rows if self.delta else None)
        if not table.has_lifetimes:
            return info
        policy = table.admit_after or 1, table.expire_after, table.capacity
        cuts = self.delta.cuts[number] if self.delta else []
        return replace(
            info,
            lifetimes=Lifetimes(
                *policy,
                "lfu" if table.evict == "lfu" else "lru",
                history.tally,
                history.waiting,
                cuts,
            ),
        )


class Save:
    """A checkpoint on its way: a thread writes the files, and then the first process publishes them.

    Creating it is a collective. Until it is complete it is the context's `pending_save`.
    """

    def __init__(
        self,
        engine: Engine,
        directory: Path,
        contents: Contents,
        in_background: bool,
        tidy: Callable[[], None],
        done: Callable[[Path | None, int], None],
    ) -> None:
        """`tidy` runs in the first process. `done` gets the path and the checksum, or None if it failed."""
        comm, tables = engine.comm, tables_of(contents.model.weights)
        self._engine, self._tidy, self._done = engine, tidy, done
        self._replaces = contents.replaces
        self._manifest, arrays = contents.manifest(engine), contents.arrays()
        arrays = (list(arrays) if in_background else arrays) if comm.is_first else ()
        paths = comm.on_first(
            lambda: [str(folder.begin(directory)), str(folder.path_for(directory, contents.step))]
        )
        self._unfinished, self.path = map(Path, paths)
        since = contents.delta.baselines if contents.delta else None
        rows = rows_to_save(engine, tables, contents.optimizer is not None, since)
        self._thread, self._is_given_up = futures.ThreadPoolExecutor(1, "densedemo-saver"), False
        self._writing = self._thread.submit(self._write, rows, arrays)
        self._publishing: futures.Future[int] | None = None
        current().pending_save = self
        atexit.register(self._at_exit)

    def await_rows(self) -> None:
        futures.wait([self._writing])

    def advance(self, wait: bool) -> None:
        comm = self._engine.comm
        if not wait and not self._is_ready():
            return
        try:
            with watchdog.phase("saving a checkpoint"):
                if self._publishing:
                    crc32 = comm.on_first(self._publishing.result)
                else:
                    written = comm.gather(self._writing.result)
                    if not wait:
                        self._publishing = self._thread.submit(self._publish, written)
                        return
                    crc32 = comm.on_first(lambda: self._publish(written))
        except SharedError:
            comm.on_first(lambda: folder.abandon(self._unfinished))
            self._end(None, 0)
            raise
        self._end(self.path, crc32)

    def _is_ready(self) -> bool:
        """Whether all processes have done their present work. If one has failed, the others give up."""
        work = self._publishing or self._writing
        states = self._engine.comm.gather(
            lambda: "busy" if not work.done() else "failed" if work.exception() else "done"
        )
        self._is_given_up = "failed" in states
        return self._is_given_up or "busy" not in states

    def _end(self, path: Path | None, crc32: int) -> None:
        current().pending_save = None
        atexit.unregister(self._at_exit)
        self._thread.shutdown()
        self._done(path, crc32)

    def _write(self, rows: SavedPieces, arrays: Arrays) -> dict[str, Any]:
        def pieces() -> Iterator[tuple[int, parts.StoredRows]]:
            for worker, table, piece in rows:
                if self._is_given_up:
                    return
                yield worker, parts.StoredRows(table, *piece)
                watchdog.progressed()

        with closing(rows):
            names = [table.name for table in self._manifest.tables]
            by_worker = parts.write_parts(
                self._unfinished, self._engine.catalog.local_owners, names, pieces()
            )
        written = parts.write_arrays(self._unfinished, arrays) if self._engine.comm.is_first else []
        return {
            "parts": [list(map(asdict, part)) for part in by_worker],
            "arrays": list(map(asdict, written)),
        }

    def _publish(self, written: list[dict[str, Any]]) -> int:
        if not self._engine.comm.is_first:
            return 0
        pieces = [[Piece(**piece) for piece in part] for own in written for part in own["parts"]]
        arrays = [ArrayInfo(**array) for array in written[0]["arrays"]]
        manifest = replace(self._manifest, parts=pieces, arrays=arrays)
        path = folder.commit(self._unfinished, manifest, self._replaces)
        self._tidy()
        return read_manifest(path).crc32

    def _at_exit(self) -> None:
        try:
            self.advance(wait=True)
        except DenseDemoError as error:
            exits.fail(error)


def _streams(engine: Engine, tables: list[Table]) -> dict[str, Any]:
    """The note on tables whose initial values came with an earlier restore, and not from the seed."""
    own = {table.name: engine.catalog.initializer_of(table) for table in tables}
    streams = {
        n: i.stream for n, i in own.items() if i.stream != Initializer.of(engine.seed, n, 0).stream
    }
    return {"streams": streams} if streams else {}
