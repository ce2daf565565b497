"""Checkpoints recognise their data by these values, which are those of version 0.1.0.

If one changes, released checkpoints are refused, or resume on other samples.
"""

from pathlib import Path

import pytest

from densedemo.data.batches.base import Peers
from densedemo.data.batches.opening import open_batches
from densedemo.data.batches.synthetic import SyntheticBatches
from densedemo.data.format.datafile import open_data_file
from densedemo.data.schema import Schema, positional_schema
from tests.support import data
from tests.support.data import tool


@pytest.mark.parametrize(
    ("slots", "nnz", "floats", "size", "digest"),
    [
        (10, 2, 0, 819, "64a948260d1fd4ba"),
        (26, 1, 13, 8192, "2e7455abb2d63e08"),
        (2, 1, 0, 8192, "5e35f47ea6860747"),
        (1, 3, 0, 5, "12ae536f3bf24023"),
    ],
)
def test_synthetic_data(monkeypatch, slots, nnz, floats, size, digest):
    monkeypatch.setattr(Schema, "describe", lambda _: "reworded")
    ranges = [(slot * size, (slot + 1) * size) for slot in range(slots)]
    batches = SyntheticBatches(
        positional_schema(slots, nnz, floats=floats).with_ranges(ranges), 4, Peers(), 7
    )
    assert batches.order == {"samples": digest, "global_batch_size": 4, "seed": 7}


def test_files_shards_and_their_shuffling(here):
    data.write_numbered("data.file", 0, 40)
    tool("split-data")
    whole = open_batches(["data.file"], None, Peers(), 4, eval_files=["data_1.file"])
    shards = open_batches([], "data_", Peers(), 4, eval_fraction=0.1, shuffle=True, seed=3)
    assert whole.order == {
        "samples": "535fee94f0ca12d8",
        "global_batch_size": 4,
        "eval_fraction": 0.0,
        "shuffle": False,
        "seed": None,
    }
    assert whole.eval_identity == "4d328694fc622457"
    assert shards.order == {
        "samples": "6fc47f6e291063e4",
        "global_batch_size": 4,
        "eval_fraction": 0.1,
        "shuffle": True,
        "seed": 3,
    }
    assert shards.train_batch(1, 2)["keys"].ravel().tolist() == [14, 13, 32, 20]


def test_interactions(here):
    rows = [f"{user},{(3 * user + i) % 11},5,{1000 + i}" for user in range(5) for i in range(3)]
    Path("ratings.csv").write_text("\n".join(rows))
    tool("convert", "movielens", "ratings.csv", "--output=ratings.file")
    batches = open_batches(["ratings.file"], None, Peers(), 4, seed=3, eval_negatives=2)
    assert batches.order == {"samples": "f-35415e66", "global_batch_size": 4, "seed": 3}
    assert batches.eval_identity == "2 negatives"
    assert batches.train_batch(1, 2)["keys"].ravel().tolist() == [0, 1, 1, 2, 1, 8, 1, 10]


@pytest.mark.parametrize(
    ("flags", "meaning"),
    [
        ("criteo", "raw Criteo ids"),
        ("criteo --buckets_per_slot=9", "Criteo ids in 9 buckets"),
        ("table --categorical=15 --multi_valued=16", "hashes of 15, 16"),
        ("table --categorical=15 --buckets_per_slot=9", "hashes of 15 in 9 buckets"),
    ],
)
def test_what_converted_keys_mean(here, flags, meaning):
    Path("log").write_text("\t".join(["1"] * 14 + ["68fd1e64"] * 26))
    kind, *rest = flags.split()
    assert tool("convert", kind, "log", "--output=out.file", *rest) == 0
    assert open_data_file("out.file").schema.source["keys"] == meaning
