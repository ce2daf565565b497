"""Small data files, made and read back."""

import pickle
from pathlib import Path

import numpy as np

from densedemo import cli
from densedemo.data.datafile import open_data_file
from densedemo.data.schema import Schema
from densedemo.data.writer import write_samples


def tool(*arguments):
    return cli.main([str(argument) for argument in arguments])


def write(path, keys, labels, rows=None):
    """With `rows`, every slot states the key range [0, rows)."""
    keys = np.asarray(keys)
    schema = Schema(*keys.shape[1:])
    schema = schema.with_ranges([(0, rows)] * schema.slots) if rows else schema
    write_samples(Path(path), schema, [{"keys": keys, "labels": np.asarray(labels)}])
    return str(path)


def write_numbered(path, first, count):
    """Each sample's one key is its number."""
    numbers = np.arange(first, first + count)
    return write(path, numbers.reshape(-1, 1, 1), numbers % 2)


def write_pickle(path, keys, labels, protocol=4):
    with open(path, "wb") as file:
        for item in (2, keys, np.asarray(labels, np.int64).reshape(-1, 1)):
            pickle.dump(item, file, protocol)
    return str(path)


def read(path):
    file = open_data_file(str(path))
    return file.read(slice(0, file.samples))


def flip_bit(path, offset, bit=0):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1 << bit
    Path(path).write_bytes(data)
