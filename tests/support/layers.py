"""Small pieces for tests of the layer in this process."""

import keras
import numpy as np

import densedemo
from densedemo.embedding.anchor import tables_of, without_anchors
from densedemo.embedding.snapshot import Snapshot
from densedemo.hashing import initial_values
from densedemo.kernels.shard import ShardRows


def rows_of(engine, table, keys):
    return initial_values(
        np.ravel(keys), table.width, engine.catalog.initializer_of(table).stream, table.init_scale
    )


def sequence(layers, shape=()):
    return keras.Sequential([keras.Input(shape, dtype="int64"), *layers])


def one_weight_model(engine, rows=None, **options):
    """Predicts w × row[key], where w and the rows of keys 0 to 9 start at 1."""
    table = densedemo.Table("t", 1, rows=rows)
    engine.store.insert(table, ShardRows(np.arange(10), [np.ones((10, 1), np.float32)]))
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="out")
    return sequence([densedemo.Embedding(table, **options), dense])


def weight_and_row(model, key=3):
    return float(model.layers[1].kernel[0, 0]), float(model.layers[0](np.array([key]))[0, 0])


def contents(engine, model):
    """Everything that training changes in a model, as plain lists."""
    tables = [Snapshot.take(engine.store, table, True) for table in tables_of(model.weights)]
    arrays = [a for t in tables for a in (t.keys, t.values, *t.state.values())]
    return [np.asarray(array).tolist() for array in (*arrays, *without_anchors(model.variables))]
