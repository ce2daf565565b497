"""Tables in and out by key: NumPy, Parquet and SOK's dumps."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import densedemo
from tests.support import checkpoints, data

KEYS = np.array([7, -3, 2**40, 0])
VALUES = np.arange(8, dtype=np.float32).reshape(4, 2) / 4


def write_sok_dump(prefix, keys, values, type_codes=(1, 5)):
    for kind, (name, array) in enumerate({"key": keys, "weight": values}.items()):
        header = b"t".rjust(256) + kind.to_bytes(4) + b" " * 32 + type_codes[kind].to_bytes(4)
        Path(f"{prefix}-{name}").write_bytes(header + array.tobytes())


def test_every_kind_of_file_fills_a_table_by_key(here, engine):
    np.savez("plain.npz", keys=KEYS, values=VALUES)
    np.savez_compressed("packed.npz", keys=KEYS, values=np.asfortranarray(VALUES, np.float64))
    pq.write_table(pa.table({"key": KEYS, "vector": VALUES.tolist()}), "lists.parquet")
    pq.write_table(pa.table({"emb": VALUES.tolist(), "item": KEYS}), "own_names.parquet")
    Path("dump").mkdir()
    write_sok_dump("dump/t", KEYS, VALUES)
    write_sok_dump("half", KEYS, VALUES.astype(np.float16), (1, 4))
    for path in [*Path().glob("*.*"), "dump", "dump/t-key", "half"]:
        table = densedemo.Table("t", 2)
        assert densedemo.load_table(table, path) == 4
        np.testing.assert_array_equal(densedemo.Embedding(table)(KEYS), VALUES)


def test_a_dumps_state_is_left_with_a_warning_where_the_rule_differs(here, engine, capsys):
    for name in ("other_0", "t_0"):
        write_sok_dump(name, KEYS, VALUES * (name == "t_0"))
    Path("t_0-Adagrad-accumulator").write_bytes(b"cut short")
    table = densedemo.Table("t", 2)
    assert densedemo.load_table(table, ".", optimizer=densedemo.Optimizer("sgd")) == 4
    np.testing.assert_array_equal(densedemo.Embedding(table)(KEYS), VALUES)
    assert "not SOK's Adagrad-accumulator: the table is trained by sgd" in capsys.readouterr().err
    with pytest.raises(
        densedemo.DenseDemoError, match="accumulator does not start with SOK's header"
    ):
        densedemo.load_table(table, "t", optimizer=densedemo.Optimizer("adagrad"))


def test_a_bad_file_is_named_and_changes_no_row(here, engine):
    np.savez("twice.npz", keys=[1, 2, 1, 3], values=VALUES)
    np.savez("wide.npz", keys=KEYS, values=np.ones((4, 3)))
    np.savez("nan.npz", keys=KEYS, values=np.where(VALUES > 1.5, np.nan, VALUES))
    np.savez("objects.npz", keys=np.array([{}, 1, 2, 3]), values=VALUES)
    np.save("bare.npy", VALUES)
    write_sok_dump("cut", KEYS, VALUES.ravel()[:-1])
    table = densedemo.Table("t", 2)
    for path, message in {
        "twice.npz": "several vectors for key 1",
        "wide.npz": "width is 2",
        "nan.npz": "key 0 is not finite",
        "objects.npz": "cannot hold as numbers",
        "bare.npy": "has no keys",
        "cut": "do not divide",
        "absent.npz": "No such file",
    }.items():
        with pytest.raises(densedemo.DenseDemoError, match=f"{path}.*{message}"):
            densedemo.load_table(table, path)
    assert engine.store.row_counts(table) == [0]
    np.savez("plain.npz", keys=KEYS, values=VALUES)
    with pytest.raises(densedemo.DenseDemoError, match="key -3 is outside table 'fixed'"):
        densedemo.load_table(densedemo.Table("fixed", 2, rows=9), "plain.npz")


def test_a_growing_table_goes_through_a_dump_with_its_state(here, train):
    data.write("data.file", np.arange(-16, 16).reshape(16, 2, 1) * 2**40, np.arange(16) % 2)
    flags = [
        "--global_batch_size=8",
        "--num_dense_layers=0",
        "--optimizer=adagrad",
        "--run_eagerly",
    ]
    train(*flags, "--checkpoint_dir=first")
    assert data.tool("export-table", "first", "--format=sok", "--output=dump") == 0
    train(
        *flags, "--seed=1", "--steps=0", "--initial_table=embedding=dump", "--checkpoint_dir=second"
    )
    first, second = (checkpoints.contents(checkpoints.newest(name)) for name in ("first", "second"))
    for part in ("keys", "values", "accumulator"):
        np.testing.assert_array_equal(second[f"embedding/{part}"], first[f"embedding/{part}"])


@pytest.mark.parametrize("name", ["table.npz", "table.parquet"])
def test_a_trained_table_goes_out_and_into_another_run(here, train, refused, name):
    data.write(
        "data.file", np.random.default_rng(0).integers(-50, 50, (16, 2, 1)), np.arange(16) % 2
    )
    flags = ["--global_batch_size=8", "--num_dense_layers=0"]
    train(*flags, "--checkpoint_dir=ckpt")
    saved = checkpoints.contents(checkpoints.newest("ckpt"))
    assert data.tool("export-table", "ckpt", "--output", name) == 0
    found = np.load(name) if name.endswith("npz") else pq.read_table(name).to_pydict()
    keys, values = map(np.asarray, found.values())
    np.testing.assert_array_equal(values[np.argsort(keys)], saved["embedding/values"])
    train(
        *flags,
        "--seed=1",
        "--steps=0",
        f"--initial_table=embedding={name}",
        "--final_weights=f.npz",
    )
    for part in ("embedding/keys", "embedding/values"):
        np.testing.assert_array_equal(np.load("f.npz")[part], saved[part])
    assert "tables of ckpt" in refused("export-table", "ckpt", "--table=x", "--output=other.npz")
