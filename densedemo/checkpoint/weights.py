"""A model's weights as plain arrays in an .npz file. Tables go by key, so any worker count reads it."""

import os
import warnings
import zipfile
import zlib
from collections import Counter
from contextlib import suppress
from typing import Any

import keras
import msgspec
import numpy as np

from densedemo.checkpoint.key_origins import KeyOrigins
from densedemo.embedding.anchor import tables_of, without_anchors
from densedemo.embedding.context import current
from densedemo.embedding.snapshot import Snapshot
from densedemo.embedding.store.rows import read_whole, rows_by_owner
from densedemo.embedding.table import Initializer
from densedemo.errors import DenseDemoError
from densedemo.files import check_replaceable, local_path, staged
from densedemo.layers import preprocessing

# The archive's comment. Each table's keys then have its initializer as theirs, in JSON.
_WHOLE_TABLES = b"densedemo: whole tables"


def save_weights(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Every process calls this. The first gathers each table whole, and writes the file.

    Weights that are not finite are refused, and an earlier file then stays.
    """
    engine, tables = current().engine, tables_of(model.weights)
    arrays = {name: weight.numpy() for name, weight in dense_weights(model).items()}
    for table in tables:
        arrays[f"{table.name}/keys"], arrays[f"{table.name}/values"] = read_whole(
            engine.store, table
        )

    def write() -> None:
        for name in (name for name, array in arrays.items() if not np.isfinite(array).all()):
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
                    archive.getinfo(f"{table.name}/keys.npy").comment = msgspec.json.encode(
                        engine.catalog.initializer_of(table)
                    )
                archive.comment = _WHOLE_TABLES

    engine.comm.on_first(write)


def check_weights_output(path: str | os.PathLike[str]) -> None:
    """Refuses to replace a file that `save_weights` did not write, such as pretrained vectors."""

    def is_ours(existing: os.PathLike[str]) -> bool:
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(existing) as archive:
            return archive.comment == _WHOLE_TABLES
        return False

    check_replaceable(os.fspath(path), "a file of weights that densedemo wrote", is_ours)


def load_weights(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Every process calls this. A file of `save_weights` makes the tables what they were.

    With a file that you have made or changed, the rows that it lacks stay as they are.
    """
    engine, dense, tables = current().engine, dense_weights(model), tables_of(model.weights)
    wanted = [*dense, *(f"{table.name}/{part}" for table in tables for part in ("keys", "values"))]

    def load() -> list[int]:
        arrays, initializers = _read(path, wanted)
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
            (snapshot.restore if snapshot.initializer else snapshot.overlay)(engine.store, table)
            if snapshot.initializer:  # no row from before is left
                current().state_of(KeyOrigins).tables.pop(table, None)
        for name, weight in dense.items():
            weight.assign(arrays[name])
        preprocessing.after_loading(model)
        return [len(snapshot.keys) for snapshot in snapshots.values()]

    loaded, held = engine.comm.collectively(load), rows_by_owner(engine.store, tables)
    for table, rows in zip(tables, loaded, strict=True):
        if not table.rows and (others := sum(held[table.name]) - rows):
            warnings.warn(
                f"Table {table.name!r} keeps {others:,} rows that {path} lacks. To be rid of them, "
                "load it into a new model.",
                stacklevel=2,
            )


def dense_weights(model: keras.Model) -> dict[str, Any]:
    """By `<layer>/<weight>`; where that is not unique, with `#<n>` after it."""
    if not model.built:
        raise DenseDemoError("the model has no weights yet. Call it on a batch first.")
    weights, seen = {}, Counter[str]()
    for weight in without_anchors(model.weights):
        name = "/".join(weight.path.split("/")[-2:])
        weights[f"{name}#{seen[name]}" if seen[name] else name] = weight
        seen[name] += 1
    return weights


def _read(
    path: str | os.PathLike[str], wanted: list[str]
) -> tuple[dict[str, np.ndarray], dict[str, Initializer]]:
    try:
        with open(local_path(path), "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
            initializers = _initializers_in(zipfile.ZipFile(file))
    except (
        OSError,
        ValueError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
        msgspec.MsgspecError,
    ) as error:
        raise DenseDemoError(
            f"cannot read {path} as an .npz file of plain arrays ({error}). Name a file that "
            "--final_weights or numpy.savez wrote."
        ) from error
    differences = {"lacks": set(wanted) - set(arrays), "also has": set(arrays) - set(wanted)}
    if any(differences.values()):
        lists = [
            f"{verb} {', '.join(sorted(names))}" for verb, names in differences.items() if names
        ]
        raise DenseDemoError(
            f"{path} does not fit the model: it {' and '.join(lists)}. Use the model flags that "
            "the file was made with."
        )
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise DenseDemoError(f"{name} in {path} has values that are not finite numbers.")
    return arrays, initializers


def _initializers_in(archive: zipfile.ZipFile) -> dict[str, Initializer]:
    noted = [e for e in archive.infolist() if e.comment and archive.comment == _WHOLE_TABLES]
    decode = msgspec.json.Decoder(Initializer).decode
    return {entry.filename.removesuffix("/keys.npy"): decode(entry.comment) for entry in noted}
