"""Which of the data's columns reach each table of a model, and what their keys mean."""

from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from densedemo.data.names import folded
from densedemo.data.samples import Bags
from densedemo.data.schema import Schema
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.training.inputs.key_probe import KeyProbe
from densedemo.training.inputs.tensors import as_batch

_FIRST_MARK = 7 * 10**15


@dataclass(frozen=True)
class KeySource:
    column: str
    salt: (
        str | None
    )  # columns of different salts have no key in common; None where ids are not salted
    meaning: str  # equal in two files if the keys of this salt stand for the same things


def sources_in(schema: Schema, ids_digest: str | None = None) -> list[KeySource]:
    """For each slot, and then each list."""
    if named := schema.description:
        return [
            KeySource(f.name, folded(f.table), named.meaning_of_keys(f)) for f in named.features
        ]
    source, count = schema.source, schema.slots + schema.lists
    if "keys" not in source:
        meaning = f"ids numbered as {ids_digest}" if ids_digest else "ids as they are"
        return [KeySource(f"slot {i}", None, meaning) for i in range(count)]
    buckets = f" in {source['buckets_per_slot']} buckets" if source.get("buckets_per_slot") else ""
    columns = [*source.get("categorical", []), *source.get("multi_valued", [])]
    columns = columns or [f"C{i + 1}" for i in range(count)]
    return [
        KeySource(c, f"place {i}", f"ids of {c} in place {i}{buckets}")
        for i, c in enumerate(columns)
    ]


def columns_by_table(model: keras.Model, schema: Schema) -> dict[Table, list[set[int]]]:
    """For each feature that a table serves, the places in `sources_in` that its keys come from.

    The model is given one sample whose keys mark their columns. Keys that it computes are not traced.
    """
    marks, samples = _FIRST_MARK + np.arange(schema.slots + schema.lists), schema.no_samples()
    samples = {
        n: np.zeros((1, *c.shape[1:]), c.dtype)
        for n, c in samples.items()
        if not isinstance(c, Bags)
    }
    samples["keys"] = np.tile(marks[: schema.slots, np.newaxis], (1, 1, schema.nnz))
    for name, mark in zip(schema.list_names, marks[schema.slots :], strict=True):
        samples[name] = Bags(np.array([mark]), np.array([1]))
    x, found = as_batch(samples, schema)[0], dict[Table, list[set[int]]]()
    for table, keys in KeyProbe(model, x).keys_by_feature(x):
        found.setdefault(table, []).append(set(np.flatnonzero(np.isin(marks, keys)).tolist()))
    return found


def check_shared_tables(model: keras.Model, schema: Schema) -> None:
    """Refuses a table that serves features which can have no key in common, unless it says so."""
    sources = sources_in(schema)
    if len({source.salt for source in sources}) < 2:
        return
    try:
        by_table = columns_by_table(model, schema)
    except (
        tf.errors.OpError,
        TypeError,
        ValueError,
        KeyError,
    ):  # the model takes other inputs than the file's
        return
    for table, features in by_table.items():
        salts = [{sources[i].salt for i in places} for places in features if places]
        if salts and not table.mixed_ids and not set.intersection(*salts):
            columns = [sources[i].column for i in sorted(set().union(*features))]
            raise DenseDemoError(
                f"table {table.name!r} serves {', '.join(columns)}, whose keys were salted apart: the same "
                f"id has another row in each. To share rows, convert with --share {','.join(columns)}. If "
                "their ids are different things, give the table mixed_ids=True."
            )
