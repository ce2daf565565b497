"""Remembers where the keys of each table's rows came from, so that data with other keys can be refused."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary, WeakSet

import keras

from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.checkpoint.provenance import TrainedOn, trained_on
from densedemo.data.batches.base import Batches
from densedemo.data.schema import Schema
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError


@dataclass(frozen=True)
class LoadedFrom:
    """A file of vectors whose integers were taken for keys, although they may be a log's ids."""

    path: Path
    says_keys: bool  # whether the file calls them keys
    could_be_hashes: bool


@dataclass
class RowOrigins:
    """Where one table's rows came from, and the data that has been found to suit them."""

    trained_on: TrainedOn | None = None
    files: list[LoadedFrom] = field(default_factory=list)
    checked: WeakSet[Batches] = field(default_factory=WeakSet)


class KeyOrigins:
    """What one context knows of the keys in its tables and its data. `Context.state_of` gives it.

    Attributes:
        tables: those with rows from a checkpoint or from a file.
        readers: the batches of every Reader that the program has open.
        streams: the schema behind each generator that `Reader.train` has returned. They stay plain
            generators, because that is what Keras takes.
    """

    def __init__(self) -> None:
        self.tables: WeakKeyDictionary[Table, RowOrigins] = WeakKeyDictionary()
        self.readers: WeakSet[Batches] = WeakSet()
        self.streams: WeakKeyDictionary[object, Schema] = WeakKeyDictionary()

    def note_restored(
        self, tables: Iterable[Table], checkpoint: Checkpoint, warn: bool = True
    ) -> None:
        """Notes that these tables now have the checkpoint's rows, and no others."""
        data = trained_on(checkpoint)
        for table in tables:
            self.tables[table] = RowOrigins(data)
        if data and warn:
            _warn_of_other_versions([data], list(self.readers))

    def note_loaded(self, table: Table, file: LoadedFrom) -> None:
        """Notes that the table has gained rows from this file, so all data must be checked again."""
        origins = self.tables.setdefault(table, RowOrigins())
        origins.files.append(file)
        origins.checked.clear()

    def note_reader(self, batches: Batches) -> None:
        """Notes a new Reader, and warns if some table was trained on another key version."""
        self.readers.add(batches)
        _warn_of_other_versions(self._data_behind(list(self.tables)), [batches])

    def pass_on_versions(self, model: keras.Model, batches: Batches) -> None:
        """Narrows the batches' key versions to those of the model's rows, before they are saved."""
        for data in self._data_behind(tables_of(model.weights)):
            batches.schema = data.with_common_versions(batches)

    def _data_behind(self, tables: Iterable[Table]) -> list[TrainedOn]:
        noted = (self.tables[table].trained_on for table in tables if table in self.tables)
        return [data for data in dict.fromkeys(noted) if data]


def _warn_of_other_versions(trained: list[TrainedOn], readers: list[Batches]) -> None:
    """Warns and does not refuse, because a Reader may be meant for another model."""
    for data in trained:
        for batches in readers:
            try:
                data.with_common_versions(batches)
            except DenseDemoError as error:
                warnings.warn(str(error), stacklevel=4)
