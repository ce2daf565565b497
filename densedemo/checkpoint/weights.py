"""A model's weights as plain arrays in an .npz file. Tables go by key, so any worker count reads it."""

import os
import zipfile
import zlib
from collections import Counter
from typing import Any

import keras
import numpy as np

from densedemo.embedding.anchor import tables_of, without_anchors
from densedemo.embedding.context import current
from densedemo.errors import DenseDemoError
from densedemo.files import local_path, staged


def save_weights(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Every process calls this. The first gathers each table whole, and writes the file."""
    engine = current().engine
    arrays = {name: weight.numpy() for name, weight in dense_weights(model).items()}
    for table in tables_of(model.weights):
        arrays[f"{table.name}/keys"], arrays[f"{table.name}/values"] = engine.read_whole(table)

    def write() -> None:
        with staged(os.fspath(path)) as temporary, open(temporary, "wb") as file:
            np.savez(file, **arrays)

    engine.comm.on_first(write)


def load_weights(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Every process calls this. Rows that the file lacks stay as they are."""
    engine, dense, tables = current().engine, dense_weights(model), tables_of(model.weights)
    wanted = [*dense, *(f"{table.name}/{part}" for table in tables for part in ("keys", "values"))]

    def load() -> None:
        arrays = _read(path, wanted)
        for name, weight in dense.items():
            if arrays[name].shape != tuple(weight.shape):
                raise DenseDemoError(
                    f"{name} in {path} has shape {arrays[name].shape}, but the model's has "
                    f"{tuple(weight.shape)}. Use the model flags that the file was made with."
                )
        for table in tables:
            try:
                engine.load(table, arrays[f"{table.name}/keys"], arrays[f"{table.name}/values"])
            except DenseDemoError as error:
                raise DenseDemoError(f"{path}: {error}") from error
        for name, weight in dense.items():
            weight.assign(arrays[name])

    engine.comm.collectively(load)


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


def _read(path: str | os.PathLike[str], wanted: list[str]) -> dict[str, np.ndarray]:
    try:
        with open(local_path(path), "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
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
    return arrays
