"""A model's weights as plain arrays in an .npz file. Tables go by key, so any worker count reads it."""

import os
import warnings
import zipfile
import zlib
from contextlib import suppress
from typing import IO

import keras
import msgspec
import numpy as np

from densedemo.arrays import Array
from densedemo.checkpoint.contents import dense_weights
from densedemo.checkpoint.key_origins import KeyOrigins
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import current
from densedemo.embedding.snapshot import Snapshot
from densedemo.embedding.store.rows import read_whole, rows_by_owner
from densedemo.embedding.table import Initializer
from densedemo.errors import DenseDemoError
from densedemo.files import check_replaceable, local_copy, staged
from densedemo.layers import preprocessing

# An archive with this comment has whole tables. The comment on each one's keys is its initializer, as JSON.
_WHOLE_TABLES = b"densedemo: whole tables"
_UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, msgspec.MsgspecError)


def save_weights(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Writes a model's dense weights and tables to an .npz file. Every process calls this.

    The first process gathers each table whole. Weights that are not finite are refused, and an earlier
    file then stays.

    Example:
        densedemo.save_weights(model, "weights.npz")
    """
    engine = current().engine
    tables = tables_of(model.weights)
    arrays = {name: weight.numpy() for name, weight in dense_weights(model).items()}
    for table in tables:
        arrays[f"{table.name}/keys"], arrays[f"{table.name}/values"] = read_whole(
            engine.store, table
        )

    def write() -> None:
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise DenseDemoError(
                    f"{name} has values that are not finite, so {path} was not written. Lower the "
                    "learning rate, and check the data for huge values."
                )
        check_weights_output(path)
        with staged(os.fspath(path)) as temporary:
            with open(temporary, "wb") as file:
                np.savez(file, **arrays)
            with zipfile.ZipFile(temporary, "a") as archive:
                for table in tables:
                    comment = msgspec.json.encode(engine.catalog.initializer_of(table))
                    archive.getinfo(f"{table.name}/keys.npy").comment = comment
                archive.comment = _WHOLE_TABLES

    engine.comm.on_first(write)


def check_weights_output(path: str | os.PathLike[str]) -> None:
    """Refuses to replace a file that `save_weights` did not write, such as pretrained vectors."""

    def is_ours(existing: IO[bytes]) -> bool:
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(existing) as archive:
            return archive.comment == _WHOLE_TABLES
        return False

    check_replaceable(os.fspath(path), "a file of weights that densedemo wrote", is_ours)


def load_weights(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Loads a model's dense weights and tables from an .npz file. Every process calls this.

    A file of `save_weights` makes the tables what they were. With a file that you have made or changed,
    the rows that it lacks stay as they are.

    Example:
        densedemo.save_weights(model, "weights.npz")
        densedemo.load_weights(model, "weights.npz")
    """
    context = current()
    engine = context.engine
    dense = dense_weights(model)
    tables = tables_of(model.weights)
    wanted = {*dense, *(f"{table.name}/{part}" for table in tables for part in ("keys", "values"))}

    def load() -> list[int]:
        arrays, initializers = _read(path)
        _check_arrays(path, arrays, wanted)
        for name, weight in dense.items():
            if arrays[name].shape != tuple(weight.shape):
                raise DenseDemoError(
                    f"{name} in {path} has shape {arrays[name].shape}, but the model's has "
                    f"{tuple(weight.shape)}. Use the model flags that the file was made with."
                )
        snapshots = {
            t: Snapshot(
                arrays[f"{t.name}/keys"], arrays[f"{t.name}/values"], initializers.get(t.name)
            )
            for t in tables
        }
        try:
            for table, snapshot in snapshots.items():
                snapshot.check_fits(engine.catalog, table)
        except DenseDemoError as error:
            raise DenseDemoError(f"{path}: {error}") from error
        for table, snapshot in snapshots.items():
            if snapshot.initializer:
                snapshot.restore(engine.store, table)
                context.state_of(KeyOrigins).tables.pop(table, None)  # No row from before is left.
            else:
                snapshot.overlay(engine.store, table)
        for name, weight in dense.items():
            weight.assign(arrays[name])
        preprocessing.after_loading(model)
        return [len(snapshot.keys) for snapshot in snapshots.values()]

    loaded = engine.comm.collectively(load)
    held = rows_by_owner(engine.store, tables)
    for table, rows in zip(tables, loaded, strict=True):
        if not table.rows and (others := sum(held[table.name]) - rows):
            warnings.warn(
                f"Table {table.name!r} keeps {others:,} rows that {path} lacks. To be rid of them, "
                "load it into a new model.",
                stacklevel=2,
            )


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Array], dict[str, Initializer]]:
    """Returns a file's arrays, and the initializers of the tables that it has whole."""
    try:
        with (
            local_copy(path) as copy,
            open(copy, "rb") as file,
            np.lib.npyio.NpzFile(file) as archive,
        ):
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
            return arrays, _initializers_in(zipfile.ZipFile(file))
    except _UNREADABLE as error:
        raise DenseDemoError(
            f"cannot read {path} as an .npz file of plain arrays ({error}). Name a file that "
            "--final_weights or numpy.savez wrote."
        ) from error


def _initializers_in(archive: zipfile.ZipFile) -> dict[str, Initializer]:
    if archive.comment != _WHOLE_TABLES:
        return {}
    return {
        entry.filename.removesuffix("/keys.npy"): msgspec.json.decode(
            entry.comment, type=Initializer
        )
        for entry in archive.infolist()
        if entry.comment
    }


def _check_arrays(path: str | os.PathLike[str], arrays: dict[str, Array], wanted: set[str]) -> None:
    """Refuses arrays with other names than those wanted, or with values that are not finite numbers."""
    differences = {"lacks": wanted - set(arrays), "also has": set(arrays) - wanted}
    phrases = [f"{verb} {', '.join(sorted(names))}" for verb, names in differences.items() if names]
    if phrases:
        raise DenseDemoError(
            f"{path} does not fit the model: it {' and '.join(phrases)}. Use the model flags that "
            "the file was made with."
        )
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise DenseDemoError(f"{name} in {path} has values that are not finite numbers.")
