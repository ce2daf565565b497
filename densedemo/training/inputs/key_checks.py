"""Refuses data whose keys would miss, or mistake, the rows that a model was given.

A Reader's batches may pass through any iterator on their way to a model. So whoever draws them says
which model they are for, with `drawing_for`, and the Reader checks them against that one. Keras's own
`fit` cannot say so, and its model is found by `Context.keras`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import keras

from densedemo.arrays import Nest
from densedemo.checkpoint import provenance
from densedemo.checkpoint.id_keys import Keying, keyings_in
from densedemo.checkpoint.key_origins import KeyOrigins, LoadedFrom
from densedemo.checkpoint.provenance import TrainedOn
from densedemo.data.batches.base import Batches
from densedemo.data.compatibility import key_spaces
from densedemo.data.schema import Schema
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.training.inputs.key_sources import features_by_table

_drawing_model: ContextVar[keras.Model | None] = ContextVar("drawing_model", default=None)


@contextmanager
def drawing_for(model: keras.Model) -> Iterator[None]:
    """Says that the batches which are drawn within the block are for this model."""
    token = _drawing_model.set(model)
    try:
        yield
    finally:
        _drawing_model.reset(token)


def drawn_for(model: keras.Model, data: Iterable[Nest]) -> Iterator[Nest]:
    """Yields the batches, each drawn under `drawing_for`."""
    source, end = iter(data), object()
    while True:
        with drawing_for(model):
            batch = next(source, end)
        if batch is end:
            return
        yield batch


def checked(
    tensors: Iterator[Nest],
    batches: Batches,
    origins: KeyOrigins,
    model_under_keras: Callable[[], keras.Model | None],
) -> Iterator[Nest]:
    """Yields a Reader's batches, once they are known to suit the model that draws them."""
    is_due = True
    for batch in tensors:
        model = None
        if is_due and origins.tables:
            model = _drawing_model.get() or model_under_keras()
        is_due = model is not None and not model.built  # it has its weights by the next batch
        if model is not None and model.built:
            check_model(model, batches, origins)
        yield batch


def check_model(model: keras.Model, batches: Batches, origins: KeyOrigins) -> None:
    """Checks the data against the tables that have rows from a checkpoint or a file. It is no collective."""
    noted = {t: origins.tables[t] for t in tables_of(model.weights) if t in origins.tables}
    unchecked = {table: rows for table, rows in noted.items() if batches not in rows.checked}
    by_data: dict[TrainedOn, list[Table]] = {}
    for table, rows in unchecked.items():
        if rows.trained_on:
            by_data.setdefault(rows.trained_on, []).append(table)
    for trained, tables in by_data.items():
        check_meanings(trained, model, tables, batches)
    _check_files(
        model, {table: rows.files for table, rows in unchecked.items() if rows.files}, batches
    )
    for rows in unchecked.values():
        rows.checked.add(batches)


def check_meanings(
    trained: TrainedOn, model: keras.Model, tables: Sequence[Table], batches: Batches
) -> None:
    """Refuses data in which the keys of one of these tables mean something else than they did.

    A table may gain features. But one that it had must still be there, and none may have changed.
    """
    before = key_spaces(trained.schema, trained.ids_digest, batches.schema)
    now = key_spaces(batches.schema, provenance.ids_digest(batches.raw_ids), trained.schema)
    if tables and before != now:
        by_salt = {space.salt: space.meaning for space in before}
        by_column = {space.column: space.meaning for space in reversed(before)}
        places = _places_by_table(model, batches.schema)
        for table in tables:
            spaces = [now[i] for i in places.get(table, [])] or now
            for space in [space for space in spaces if space.salt in by_salt] or spaces:
                if space.meaning != by_salt.get(space.salt):
                    was = by_salt.get(space.salt) or by_column.get(space.column, "others")
                    raise DenseDemoError(
                        f"the keys of table {table.name!r} have changed their meaning: they are "
                        f"{space.meaning} in {batches.name}, and were {was} in {trained.checkpoint}. "
                        "Convert the data as before, or give the table another name, which a warm "
                        "start leaves fresh."
                    )
    trained.with_common_versions(batches)


def _check_files(
    model: keras.Model, files: dict[Table, list[LoadedFrom]], batches: Batches
) -> None:
    """Refuses vectors that were loaded under a log's ids, for a table that is looked up by their hashes."""
    keyings = keyings_in(batches)
    if not (files and any(keyings)):
        return
    places = _places_by_table(model, batches.schema)
    for table in files:
        readers = [keyings[i] for i in places.get(table, [])]
        for file in files[table]:
            if readers and all(keying and _never_meet(file, keying) for keying in readers):
                raise DenseDemoError(
                    f"table {table.name!r} has vectors from {file.path} under what look like the log's "
                    f"own ids, but {batches.name} turns ids into other keys, so no sample would read "
                    "them. Name that column `id` (the array `ids`, in an .npz file), and give "
                    "load_table the Reader as `data`. If they are keys, name the column `key`."
                )


def _never_meet(file: LoadedFrom, keying: Keying) -> bool:
    return not file.says_keys or (keying.fills_64_bits and not file.could_be_hashes)


def _places_by_table(model: keras.Model, schema: Schema) -> dict[Table, list[int]]:
    """Returns the places of the features whose keys each table looks up as they are."""
    by_table = features_by_table(model, schema)
    return {table: sorted(set().union(*lookups)) for table, lookups in by_table.items()}
