"""Small pieces for tests of the layer in this process."""

import keras
import numpy as np

from densedemo.hashing import initial_values


def rows_of(engine, table, keys):
    return initial_values(np.ravel(keys), table.width, engine.seed_of(table), table.init_scale)


def sequence(layers, shape=()):
    return keras.Sequential([keras.Input(shape, dtype="int64"), *layers])
