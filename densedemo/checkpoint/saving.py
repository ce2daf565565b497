"""Writes one checkpoint. Each process writes its own rows, and the first one all the rest."""

import atexit
import datetime
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain

import keras
import msgspec
import numpy as np

from densedemo import __version__
from densedemo.arrays import Array
from densedemo.checkpoint import vocabularies
from densedemo.checkpoint.chain import Delta
from densedemo.checkpoint.contents import Optimizer, notes_on_streams, variable_groups
from densedemo.checkpoint.format import folder, parts
from densedemo.checkpoint.format.manifest import (
    ArrayInfo,
    LifetimeInfo,
    Manifest,
    Piece,
    TableInfo,
    read_manifest,
)
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import Context
from densedemo.embedding.engine import Engine, rows_to_save, table_histories
from densedemo.embedding.store.protocol import SavedPieces, TableHistory
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError, SharedError
from densedemo.files import Location, locate
from densedemo.runtime import exits, watchdog

_NamedArrays = Iterable[tuple[str, Array]]


@dataclass(frozen=True)
class Draft:
    """What a checkpoint is to hold."""

    model: keras.Model
    optimizer: Optimizer | None
    step: int
    notes: Mapping[str, object]
    data_arrays: Mapping[str, Array]
    delta: Delta | None
    replaces: Location | None  # an earlier save of the same step

    def manifest(self, engine: Engine) -> Manifest:
        """A collective that returns the manifest, as yet without pieces and arrays."""
        tables = tables_of(self.model.weights)
        histories = table_histories(engine, tables)
        infos = [self._table_info(engine, table, histories[i], i) for i, table in enumerate(tables)]
        created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        notes = {"created": created, "densedemo": __version__, **self.notes}
        notes |= notes_on_streams(engine, tables)
        rule = self.optimizer.rule.name if self.optimizer else None
        parent = self.delta.parent if self.delta else None
        return Manifest(self.step, engine.seed, rule, infos, [], [], notes, parent=parent)

    def arrays(self) -> _NamedArrays:
        """A collective that returns the named arrays. Each variable is read only when its turn comes."""
        variables: dict[str, keras.Variable] = {}
        for group, members in variable_groups(self.model, self.optimizer).items():
            variables |= {f"{group}/{name}": variable for name, variable in members.items()}
        others = {f"data/{name}": array for name, array in self.data_arrays.items()}
        others |= vocabularies.arrays_of(self.model)
        if self.optimizer and self.optimizer.accumulator:
            gradients = self.optimizer.accumulator.read_rows()
            others |= {f"accumulated/{name}": array for name, array in gradients.items()}
        values = ((name, np.asarray(variable.numpy())) for name, variable in variables.items())
        return chain(values, others.items())

    def _table_info(
        self, engine: Engine, table: Table, history: TableHistory, number: int
    ) -> TableInfo:
        placement = engine.placements[table]
        owners = placement.owners
        lifetimes = None
        if table.has_lifetimes:
            lifetimes = LifetimeInfo(
                admit_after=table.admit_after or 1,
                expire_after=table.expire_after,
                capacity=table.capacity,
                evict="lfu" if table.evict == "lfu" else "lru",
                tally=history.tally,
                waiting=history.waiting,
                cuts=self.delta.cuts[number] if self.delta else [],
            )
        return TableInfo(
            name=table.name,
            width=table.width,
            rows=table.rows,
            first_key=table.first_key,
            init_scale=engine.catalog.initializer_of(table).scale,
            state=engine.catalog.state_of(table) if self.optimizer else {},
            placement=placement.name,
            owners=[owners[0], owners[-1]] if len(owners) < placement.workers else None,
            planned=engine.placements.was_planned(table),
            initializer=table.initializer,
            dtype=table.dtype,
            clock=history.clock,
            lifetimes=lifetimes,
            total_rows=history.rows if self.delta else None,
        )


@dataclass(frozen=True)
class _Written:
    """What one process has written: a list of pieces for each of its workers, and the first's arrays."""

    parts: list[list[Piece]]
    arrays: list[ArrayInfo]


class Save:
    """A checkpoint on its way: a thread writes the files, and then the first process publishes them.

    Creating it is a collective. Until it has ended, it is the context's `pending_save`.

    Args:
        in_background: whether steps may run before it has ended.
        prune: is called in the first process, once the checkpoint is published.
        on_end: is called in every process, with the checkpoint's path and checksum, or None if it failed.
    """

    def __init__(
        self,
        context: Context,
        directory: Location,
        draft: Draft,
        in_background: bool,
        prune: Callable[[], None],
        on_end: Callable[[Location | None, int], None],
    ) -> None:
        engine, comm = context.engine, context.comm
        self._context = context
        self._replaces = draft.replaces
        self._prune = prune
        self._on_end = on_end
        self._is_cancelled = False
        self._manifest = draft.manifest(engine)
        arrays = draft.arrays()
        if in_background and comm.is_first:
            arrays = list(arrays)  # The next step changes the variables.
        self._medium = medium = folder.medium_of(directory)
        self._unfinished = locate(comm.on_first(lambda: str(medium.begin(directory, draft.step))))
        final = comm.on_first(lambda: str(medium.final_path(self._unfinished, draft.step)))
        self.path = locate(final)
        since = draft.delta.watermarks if draft.delta else None
        rows = rows_to_save(
            engine, tables_of(draft.model.weights), draft.optimizer is not None, since
        )
        self._thread = ThreadPoolExecutor(1, "densedemo-saver")
        self._writing = self._thread.submit(self._write, rows, arrays)
        self._publishing: Future[int] | None = None
        context.pending_save = self
        atexit.register(self._finish_at_exit)

    def advance(self, wait: bool) -> None:
        """A collective that moves the save on, with `wait` to its end. It raises if a write has failed."""
        comm = self._context.comm
        if not wait and not self._is_ready():
            return
        try:
            with watchdog.phase("saving a checkpoint"):
                if self._publishing:
                    crc32 = comm.on_first(self._publishing.result)
                else:
                    written = comm.gather(lambda: msgspec.to_builtins(self._writing.result()))
                    if not wait:
                        self._publishing = self._thread.submit(self._publish, written)
                        return
                    # Not in the thread, which takes no more work once the program is ending.
                    crc32 = comm.on_first(lambda: self._publish(written))
        except SharedError:
            comm.on_first(lambda: self._medium.abandon(self._unfinished))
            self._end(None, 0)
            raise
        self._end(self.path, crc32)

    def _is_ready(self) -> bool:
        """Returns whether all processes have done their present work. If one has failed, all give up."""
        work = self._publishing or self._writing

        def status() -> str:
            if not work.done():
                return "busy"
            return "failed" if work.exception() else "done"

        statuses = self._context.comm.gather(status)
        self._is_cancelled = "failed" in statuses
        return self._is_cancelled or "busy" not in statuses

    def _write(self, rows: SavedPieces, arrays: _NamedArrays) -> _Written:
        """Writes this process's files. It runs in the thread."""

        def pieces() -> Iterator[tuple[int, parts.StoredRows]]:
            for worker, table, piece in rows:
                if self._is_cancelled:
                    return
                yield worker, parts.StoredRows(table, *piece)
                watchdog.progressed()

        ranks = self._context.engine.catalog.local_owners
        names = [table.name for table in self._manifest.tables]
        with closing(rows):
            by_worker = parts.write_parts(self._unfinished, ranks, names, pieces())
        is_first = self._context.comm.is_first
        return _Written(by_worker, parts.write_arrays(self._unfinished, arrays) if is_first else [])

    def _publish(self, by_process: list[object]) -> int:
        """Commits the checkpoint in the first process, and returns its manifest's checksum there."""
        if not self._context.comm.is_first:
            return 0
        written = msgspec.convert(by_process, list[_Written])
        pieces = [part for process in written for part in process.parts]
        manifest = replace(self._manifest, parts=pieces, arrays=written[0].arrays)
        path = folder.commit(self._unfinished, manifest, self._replaces)
        self._prune()
        return read_manifest(path).crc32

    def _end(self, path: Location | None, crc32: int) -> None:
        self._context.pending_save = None
        atexit.unregister(self._finish_at_exit)
        self._thread.shutdown()
        self._on_end(path, crc32)

    def _finish_at_exit(self) -> None:
        try:
            self.advance(wait=True)
        except DenseDemoError as error:
            exits.fail(error)
