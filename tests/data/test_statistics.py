"""`densedemo inspect --stats`, against plain Python, and the drift that it finds from a checkpoint."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from densedemo.checkpoint import provenance
from densedemo.data.batches.base import Peers
from densedemo.data.batches.opening import open_batches
from densedemo.data.statistics import text
from densedemo.errors import DenseDemoError
from tests.support import internals, lake
from tests.support.data import tool

FEATURES = """
label = "click"
categorical = ["user", "city"]
multi_valued = ["tags"]
log = ["price"]
vector = ["picture"]
cross = [["user", "city"]]
edges = { age = [20, 40] }
"""


def columns(seed=0, rows=3000):
    random = np.random.default_rng(seed)
    return {
        "click": (random.random(rows) < 0.05).astype(int).tolist(),
        "user": (random.zipf(1.3, rows) % 2000).tolist(),
        "city": random.choice(
            np.array(["Oslo", "Köln", "Lima", None]), rows, p=[0.6, 0.25, 0.1, 0.05]
        ).tolist(),
        "tags": [random.integers(0, 30, n).tolist() for n in random.integers(0, 5, rows)],
        "price": [None if p < 0.1 else p for p in random.exponential(5, rows).round(2).tolist()],
        "age": random.integers(10, 70, rows).tolist(),
        "picture": random.normal(size=(rows, 2)).tolist(),
    }


@pytest.fixture
def stats(here, capsys):
    Path("features.toml").write_text(FEATURES)

    def run(*arguments, **changes):
        table = {
            name: column for name, column in (columns(1) | changes).items() if column is not None
        }
        pq.write_table(pa.table(table), "log.parquet", row_group_size=500)
        assert tool("inspect", "--stats", *arguments) == 0
        capsys.readouterr()
        assert tool("inspect", "--stats", "--json", *arguments) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("described", [[], ["--features=features.toml"]])
def test_a_logs_figures(stats, described, monkeypatch):
    monkeypatch.setattr("densedemo.data.sources.typed_source.CHUNK_VALUES", 200)
    monkeypatch.setattr("densedemo.data.statistics.tally._LEAST_TO_MERGE", 10)
    facts, log = stats("log.parquet", *described), columns(1)
    found = facts["features"]
    assert facts["samples"] == 3000
    items = {
        "user": log["user"],
        "city": [c or "" for c in log["city"]],
        "tags": [tag for tags in log["tags"] for tag in tags],
    }
    for name, values in items.items():
        counts = Counter(map(str, values))
        assert found[name]["distinct"] == len(counts)
        shares = [count / len(values) for _, count in counts.most_common(10)]
        assert [each["share"] for each in found[name]["most_frequent"]] == pytest.approx(shares)
        assert all(
            each["share"] == counts[each["value"]] / len(values)
            for each in found[name]["most_frequent"]
        )
    blanks = {
        name: np.mean([cell in (None, []) for cell in column]) for name, column in log.items()
    }
    assert {name: figures["blank_share"] for name, figures in found.items()} == pytest.approx(
        blanks
    )
    lengths = list(map(len, log["tags"]))
    assert found["tags"]["lengths"] == pytest.approx(
        {"min": 0, "median": 2, "mean": np.mean(lengths), "p99": 4, "max": 4}
    )
    for name in ("price", "age", "click", "picture"):
        numbers = np.array([cell for cell in log[name] if cell is not None], float)
        assert found[name]["range"] == pytest.approx(
            {"min": numbers.min(), "mean": numbers.mean(), "max": numbers.max()}, 1e-5
        )
    assert "range" not in found["city"]


def test_a_data_file_has_its_logs_figures(stats):
    of_log = stats("log.parquet", "--features=features.toml")["features"]
    assert (
        tool("convert", "table", "log.parquet", "--features=features.toml", "--output=log.file")
        == 0
    )
    of_file = stats("log.file")["features"]
    for name in ("user", "city", "tags"):
        for figures in (of_log[name], of_file[name]):
            figures["most_frequent"] = [each["share"] for each in figures["most_frequent"]]
        assert of_file[name] == of_log[name]
    assert of_file["price"]["blank_or_zero_share"] == of_log["price"]["blank_share"]
    assert of_file["price"]["range"]["max"] == pytest.approx(of_log["price"]["range"]["max"], 1e-5)


def test_text_with_bad_rows_and_folders(stats):
    Path("log.csv").write_text("click,user,price\n1,7,2\n0,7.0,\n1,8,x\n")
    assert stats("log.csv")["features"]["user"]["most_frequent"][0] == {
        "value": "7",
        "share": 2 / 3,
    }
    Path("small.toml").write_text('label = "click"\ncategorical = "user"\nnumeric = "price"')
    facts = stats("log.csv", "--features=small.toml")
    assert (facts["samples"], facts["bad_rows"]) == (2, 1) and "line 4" in facts["first_bad_row"]
    lake.write_days(Path("days"))
    assert stats("days", f"--where=day>{lake.DAYS[0]}")["features"]["day"]["distinct"] == 2


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, cluster):
    folder = tmp_path_factory.mktemp("drift")
    pq.write_table(pa.table(columns()), folder / "log.parquet")
    (folder / "features.toml").write_text(FEATURES)
    flags = [
        f"--data_filename={folder}/log.parquet",
        f"--features={folder}/features.toml",
        "--global_batch_size=500",
    ]
    with lake.own_cache(folder / "cache"):
        internals.train(
            [*flags, "--model=deepfm", "--deepfm_mlp=2", f"--checkpoint_dir={folder}/ckpt"]
        )
    return f"--against={folder}/ckpt"


def test_fresh_data_of_the_same_kind_has_not_drifted(stats, checkpoint):
    for seed, rows in [(2, 3000), (3, 200), (4, 20), (5, 3)]:
        assert stats("log.parquet", checkpoint, **columns(seed, rows))["drift"] == []
    known = set(columns()["user"])
    unseen = np.mean([user not in known for user in columns(1)["user"]])
    assert stats("log.parquet", checkpoint)["features"]["user"]["unseen_share"] == pytest.approx(
        unseen
    )


@pytest.mark.parametrize(
    ("name", "change", "kind"),
    [
        ("city", lambda _: None, "blanks"),
        ("price", lambda _: None, "blanks"),
        ("age", lambda _: None, "blanks"),
        ("tags", lambda _: [], "blanks"),
        ("picture", lambda _: None, "blanks"),
        ("user", lambda user: f"u{user}", "new_keys"),
        ("city", lambda city: city and "Lima", "frequencies"),
        ("age", lambda age: age * 12, "frequencies"),
        ("tags", lambda tags: tags * 2, "lengths"),
        ("price", lambda price: price and price * 100, "distribution"),
        ("click", lambda _: 0, "rate"),
        ("city", None, "missing"),
        ("click", None, "missing"),
    ],
)
def test_each_kind_of_drift_is_found_in_its_feature_alone(stats, checkpoint, name, change, kind):
    changed = {name: change and list(map(change, columns(1)[name]))}
    assert [
        (d["feature"], d["kind"]) for d in stats("log.parquet", checkpoint, **changed)["drift"]
    ] == [(name, kind)]


def test_many_unreadable_rows_are_drift(stats, checkpoint):
    prices = [
        str(price or "") if row % 10 else "N/A ms" for row, price in enumerate(columns(1)["price"])
    ]
    (found,) = stats("log.parquet", checkpoint, price=prices)["drift"]
    assert (found["kind"], found["now"]) == ("unreadable", 0.1)


def test_a_log_of_other_columns_misses_them_all(stats, checkpoint):
    found = stats("log.parquet", checkpoint, **dict.fromkeys(columns()), other=[1, 2])["drift"]
    assert {each["feature"]: each["kind"] for each in found} == dict.fromkeys(columns(), "missing")


def test_the_reference_passes_over_damage_and_takes_one_shard(here):
    users = np.arange(500_000)
    pq.write_table(
        pa.table({"user": users, "click": np.random.default_rng(0).random(len(users)) < 0.05}),
        "log.parquet",
    )
    Path("features.toml").write_text('label = "click"\ncategorical = ["user"]')
    assert (
        tool("convert", "table", "log.parquet", "--features=features.toml", "--output=log.file")
        == 0
    )
    assert tool("split-data", "--filename=log.file", "--split_num=2", "--save_prefix=shard_") == 0
    both, first = (
        open_batches([], "shard_", Peers()),
        open_batches(["shard_0.file"], None, Peers()),
    )
    assert both.reference == first.reference
    content = bytearray(Path("log.file").read_bytes())
    content[len(content) // 2] ^= 1
    Path("log.file").write_bytes(content)
    batches = open_batches(["log.file"], None, Peers())
    with pytest.raises(DenseDemoError, match="corrupt"):
        [batches.train_batch(0, step) for step in range(batches.steps_per_epoch)]
    assert batches.reference["click"].mean == pytest.approx(0.05, abs=0.02)


def test_without_a_reference_it_does_not_say_that_nothing_has_drifted(
    stats, checkpoint, monkeypatch
):
    assert stats("log.parquet", checkpoint)["has_reference"]
    trained_on = provenance.trained_on
    monkeypatch.setattr(
        provenance, "trained_on", lambda each: replace(trained_on(each), reference={})
    )
    facts = stats("log.parquet", checkpoint, price=[None] * 3000)
    assert not facts["has_reference"] and "Other drift is not known" in list(text.lines(facts))[-1]


def test_a_data_file_drifts_too(stats, checkpoint):
    stats("log.parquet", city=[None] * 3000)
    assert (
        tool("convert", "table", "log.parquet", "--features=features.toml", "--output=log.file")
        == 0
    )
    kinds = {each["feature"]: each["kind"] for each in stats("log.file", checkpoint)["drift"]}
    assert kinds.keys() == {"city", "user_x_city"} and kinds["city"] == "blanks"


def test_what_is_refused(stats, checkpoint, refused):
    stats("log.parquet")
    assert "Name those with --against" in refused(
        "inspect", "--stats", checkpoint.partition("=")[2]
    )
    assert "for --stats" in refused("inspect", "log.parquet", "--where=age>3")
    assert "does not exist" in refused("inspect", "--stats", "absent.csv")
