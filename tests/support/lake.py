"""One small log, and the ways in which a data lake holds it."""

import os
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from densedemo.data.converters import cache
from densedemo.data.format.datafile import open_data_file
from tests.support.data import tool

TOML = """
label = ["click", "buy"]
categorical = ["user", "item", "day"]
multi_valued = ["tags", "seen"]
numeric = ["price", "member"]
vector = ["picture"]
cross = [["user", "item"], ["day", "tags"]]
list_weights = { tags = "scores" }
share = [["item", "seen"]]
"""
FEATURES = tomllib.loads(TOML)
DAYS = ["2024-05-01", "2024-05-02", "2024-05-03"]


def rows(count=60):
    """In the order of their days. A purchase is unknown without a click, and so is some of everything."""
    random = np.random.default_rng(0)
    made = []
    for i in range(count):
        click, tags = int(random.integers(2)), random.choice(["a", "b c", "é", "7"], i % 4).tolist()
        made.append(
            {
                "click": click,
                "buy": int(random.integers(2)) if click else None,
                "user": [f"u{random.integers(9)}", None][i % 17 == 5],
                "item": int(random.integers(1, 12)),
                "tags": tags,
                "scores": (random.integers(1, 9, len(tags)) / 4).tolist(),
                "seen": random.integers(1, 12, i % 5).tolist(),
                "price": [float(random.integers(99) / 4), None][i % 11 == 3],
                "member": bool(random.integers(2)),
                "picture": [(random.integers(-8, 8, 3) / 8).tolist(), None][i % 13 == 7],
                "day": DAYS[3 * i // count],
            }
        )
    return made


def write(path, records, **options):
    """Writes Parquet, from a table, a dict of columns or a list of rows."""
    table = pa.Table.from_pylist(records) if isinstance(records, list) else pa.table(records)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return str(path)


def write_days(folder, days=DAYS, count=60):
    """Writes a part for each day, which is in its path alone."""
    table = pa.Table.from_pylist(rows(count))
    for day in days:
        of_day = table.filter(pc.field("day") == day).drop_columns("day")
        write(f"{folder}/day={day}/part-0.parquet", of_day)
    return str(folder)


def write_all(folder):
    write_days(folder / "lake")
    (folder / "lake.toml").write_text(TOML)


def write_tfrecord(path, records, compression=""):
    import tensorflow as tf

    with tf.io.TFRecordWriter(os.fspath(path), compression) as writer:
        for record in records:
            example = tf.train.Example()
            for name, cell in record.items():
                feature = example.features.feature
                for value in [] if cell is None else cell if isinstance(cell, list) else [cell]:
                    if isinstance(value, str):
                        feature[name].bytes_list.value.append(value.encode())
                    elif isinstance(value, float):
                        feature[name].float_list.value.append(value)
                    else:
                        feature[name].int64_list.value.append(int(value))
            writer.write(example.SerializeToString())
    return str(path)


def as_text(cell, separator="|", null=""):
    if isinstance(cell, list):
        return separator.join(map(as_text, cell))
    return null if cell is None else str(cell).lower() if isinstance(cell, bool) else str(cell)


def converted(*arguments, output="out.file"):
    """Converts logs by the features of this module, and returns the file's bytes."""
    Path("lake.toml").write_text(TOML)
    assert tool("convert", "table", *arguments, "--features=lake.toml", f"--output={output}") == 0
    return Path(output).read_bytes()


def columns(*arguments):
    """Converts logs by these flags, and returns each input and label as a list."""
    assert tool("convert", "table", *arguments, "--by_name", "--output=columns.file") == 0
    file = open_data_file("columns.file")
    samples = file.read(slice(0, file.samples))
    named = file.schema.model_inputs(samples) | file.schema.label_columns(samples)

    def as_list(column):
        if isinstance(column, np.ndarray):
            return (column[:, 0] if column.shape[1:] == (1,) else column).tolist()
        return [part.tolist() for part in np.split(column.keys, np.cumsum(column.lengths))[:-1]]

    return {name: as_list(column) for name, column in named.items()}


def own_cache(folder):
    """Returns a block in which logs are cached in this folder. DENSEDEMO_CACHE would move the kernels too."""
    Path(folder).mkdir(exist_ok=True)
    return mock.patch.object(cache, "private_cache_dir", lambda _: Path(folder))


def key(table, value):
    import farmhash

    return int(np.uint64(farmhash.Fingerprint64(f"{table}:{value}")).view(np.int64))
