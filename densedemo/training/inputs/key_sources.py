"""Finds out which of the data's features reach each table of a model."""

import keras
import numpy as np
import tensorflow as tf

from densedemo.data.compatibility import key_spaces
from densedemo.data.samples import Bags, Samples
from densedemo.data.schema import Schema
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.training.inputs.key_probe import KeyProbe
from densedemo.training.inputs.tensors import as_batch

FIRST_MARK = 7 * 10**15


def features_by_table(model: keras.Model, schema: Schema) -> dict[Table, list[set[int]]]:
    """Returns, for each lookup in a table, the places in `schema.features` that its keys come from.

    The model is given one sample whose keys mark their features, so keys that it computes are not
    traced. The result is empty if the program changes the batches before the model gets them.
    """
    marks = FIRST_MARK + np.arange(len(schema.features))
    sample: Samples = {
        name: np.zeros((1, *shape), t) for name, (t, shape) in schema.columns().items()
    }
    sample["keys"] = np.tile(marks[: schema.slots, np.newaxis], (1, 1, schema.nnz))
    for name, mark in zip(schema.list_names, marks[schema.slots :], strict=True):
        sample[name] = Bags(np.array([mark]), np.array([1]))
    sample |= dict.fromkeys(
        schema.weights_names.values(), Bags(np.ones(1, np.float32), np.array([1]))
    )
    sample |= {
        times.name: Bags(np.zeros(1, np.int64), np.array([1])) for times in schema.item_times
    }
    try:
        x = as_batch(sample, schema)[0]
        lookups = KeyProbe(model, x).keys_by_feature(x)
    except (tf.errors.OpError, TypeError, ValueError, KeyError):
        return {}
    places: dict[Table, list[set[int]]] = {}
    for table, keys in lookups:
        places.setdefault(table, []).append(set(np.flatnonzero(np.isin(marks, keys)).tolist()))
    return places


def check_shared_tables(model: keras.Model, schema: Schema) -> None:
    """Refuses a table that serves features which can have no key in common, unless it says so."""
    spaces = key_spaces(schema)
    if len({space.salt for space in spaces}) < 2:
        return
    for table, lookups in features_by_table(model, schema).items():
        salts = [{spaces[i].salt for i in places} for places in lookups if places]
        if salts and not table.mixed_ids and not set.intersection(*salts):
            columns = [spaces[i].column for i in sorted(set().union(*lookups))]
            raise DenseDemoError(
                f"table {table.name!r} serves {', '.join(columns)}, whose keys were salted apart: the "
                "same id has another row in each. To share rows, convert with --share "
                f"{','.join(columns)}. If their ids are different things, give the table mixed_ids=True."
            )
