"""Small data files, made and read back."""

import pickle
from pathlib import Path

import numpy as np

from densedemo import cli
from densedemo.data.format.datafile import open_data_file
from densedemo.data.format.writer import write_samples
from densedemo.data.schema import positional_schema

# The flags of the quickest run that writes a record.
TINY = [
    "--dense_units=8",
    "--num_dense_layers=1",
    "--use_synthetic_data",
    "--steps=3",
    "--output_dir=.",
]


def tool(*arguments):
    return cli.main([str(argument) for argument in arguments])


def write(path, keys, labels, rows=None):
    """With `rows`, every slot states the key range [0, rows)."""
    keys = np.asarray(keys)
    schema = positional_schema(*keys.shape[1:])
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


def write_table_and_ratings(folder):
    """`lists.file`, with every kind of column and a key range, and the interactions `ratings.file`."""
    random = np.random.default_rng(0)
    rows = ["y,a,b,x,tags,w"]
    for _ in range(60):
        label, a, b, x, w = random.integers(0, [2, 9, 4, 50, 3])
        tags = "|".join(map(str, random.integers(0, 12, random.integers(0, 4))))
        rows.append(f"{label},{a},{b},{x},{tags},{w + 0.5}")
    (folder / "lists.csv").write_text("\n".join(rows))
    columns = ["--label=y", "--categorical=a,b", "--numeric=x", "--multi_valued=tags", "--weight=w"]
    output = ["--output", folder / "lists.file", "--buckets_per_slot=7"]
    assert tool("convert", "table", folder / "lists.csv", *columns, *output) == 0
    ratings = [
        f"{u},{i},4,{1000 + random.integers(99)}" for u in range(9) for i in random.choice(40, 6)
    ]
    (folder / "ratings.csv").write_text("\n".join(ratings))
    assert (
        tool("convert", "movielens", folder / "ratings.csv", "--output", folder / "ratings.file")
        == 0
    )
