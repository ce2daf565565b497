"""`export` and `predict` give the trainer's own predictions."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import densedemo
from tests.support import data, internals
from tests.support.processes import QUICK_START, ROOT, launcher, python, run
from tests.support.tiers import case

DLRM = ["--model=dlrm", "--bottom_mlp=4", "--top_mlp=6,1"]
COLUMNS = [
    "--categorical=City Name,item",
    "--numeric=price",
    "--multi_valued=tags",
    "--id_column=id",
]
IDS = ["007", "=1+1", 'say "hi", twice', "-5", "Zoë", "", "@x", "two\nlines"]


def table_rows(count, seed):
    random = np.random.default_rng(seed)
    cities = ["Paris", " Paris ", "São Paulo", "", "TRUE", f"only in {seed}"]
    tags = ["a|b", "", "b;c", "['a', 'd e']", "12 7", "New York", f"x{seed}|a"]
    return [
        {
            "id": IDS[i % len(IDS)],
            "y": i % 2,
            "City Name": str(random.choice(cities)),
            "item": str(random.choice(["260", "260.0", "7", str(seed)])),
            "price": str(random.choice(["", "2.5", "40"])),
            "tags": str(random.choice(tags)),
        }
        for i in range(count)
    ]


def criteo_rows(count, seed):
    random = np.random.default_rng(seed)
    ids = ["", "68fd1e64", "68FD1E64", "0000000a", "a", "ffffffff", f"{seed}abc0000"]
    return [
        {"label": i % 2}
        | {f"I{j}": str(random.choice(["", "-1", "5", "300"])) for j in range(1, 14)}
        | {f"C{j}": str(random.choice(ids)) for j in range(1, 27)}
        for i in range(count)
    ]


def convert(kind, rows, name, *flags):
    with open(f"{name}.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    assert data.tool("convert", kind, f"{name}.csv", f"--output={name}.file", *flags) == 0


def as_request(rows, texts, numbers):
    request = {name: [row[column] for row in rows] for name, column in texts.items()}
    return request | {name: [float(row[name] or "nan") for row in rows] for name in numbers}


def trainers_logits(flags, path):
    """Trains, and scores the file with that very model."""
    common = [
        "--global_batch_size=8",
        "--steps=6",
        "--learning_rate=0.05",
        "--seed=3",
        "--run_eagerly",
    ]
    logits = internals.train_and_predict([*common, *flags], data.read(path))
    assert np.std(logits) > 1e-3
    return logits


def serve(requests):
    Path("requests.json").write_text(json.dumps(requests))
    python(
        ROOT / "tests/support/serve_plain.py",
        "requests.json",
        "answers.json",
        PYTHONPATH=str(QUICK_START),
    )
    return json.loads(Path("answers.json").read_text())


def export(name, *flags):
    assert data.tool("export", f"{name}_ckpt", f"--output={name}_model", *flags) == 0
    return f"{name}_model"


@pytest.mark.slow
def test_exported_models_answer_raw_rows_as_the_trainer_does(here, cluster):
    texts = {"city_name": "City Name", "item": "item", "tags": "tags"}
    table = "table", table_rows, ["--label=y", *COLUMNS], texts, ["price"]
    criteo = (
        "criteo",
        criteo_rows,
        [],
        {f"C{j}": f"C{j}" for j in range(1, 27)},
        [f"I{j}" for j in range(1, 14)],
    )
    own = ["--model=tests.support.user_models:subclassed"]
    requests, expected = {}, {}
    for name, (kind, make_rows, flags, texts, numbers), buckets, model in [
        ("growing", table, [], DLRM),
        ("own", table, ["--buckets_per_slot=5"], own),
        ("criteo", criteo, [], DLRM),
        ("folded", criteo, ["--buckets_per_slot=11"], ["--dense_units=8", "--num_dense_layers=1"]),
    ]:
        new = make_rows(20, seed=2)  # with values that training never saw
        convert(kind, make_rows(48, seed=1), name, *flags, *buckets)
        convert(kind, new, f"{name}_new", *flags, *buckets)
        training = [*model, f"--data_filename={name}.file", f"--checkpoint_dir={name}_ckpt"]
        expected[name] = trainers_logits(training, f"{name}_new.file")
        served = export(name, *own * (model is own))
        requests[name] = served, "serving_default", as_request(new, texts, numbers)
    keys = data.read("folded_new.file")["keys"].astype(int)
    requests["keys"], expected["keys"] = (
        ("folded_model", "keys", {"keys": keys.tolist()}),
        expected["folded"],
    )
    requests["outside"] = "folded_model", "keys", {"keys": (keys + 1000).tolist()}
    requests["not_hex"] = (
        "criteo_model",
        "serving_default",
        requests["criteo"][2] | {"C3": ["xyz"] * 20},
    )
    requests["empty"] = (
        "growing_model",
        "serving_default",
        {name: [] for name in requests["growing"][2]},
    )

    ratings = [
        {"user": 10 * u, "item": 3 * ((u * i) % 23), "time": i}
        for u in range(1, 7)
        for i in range(6)
    ]
    convert("movielens", ratings, "ncf")
    training = ["--model=ncf", "--data_filename=ncf.file", "--checkpoint_dir=ncf_ckpt"]
    expected["ncf"] = trainers_logits(training, "ncf.file")
    ids = [sorted({row[side] for row in ratings}) for side in ("user", "item")]
    pairs = [np.take(ids[i], data.read("ncf.file")["keys"][:, i, 0]).tolist() for i in (0, 1)]
    requests["ncf"] = (
        export("ncf"),
        "serving_default",
        dict(zip(("user", "item"), pairs, strict=True)),
    )
    requests["unseen"] = (
        "ncf_model",
        "serving_default",
        {"user": [5, 999, 10], "item": [0, 0, 0]},
    )

    answers = serve(requests)
    for name, logits in expected.items():
        np.testing.assert_allclose(answers[name]["logit"], logits, atol=2e-5, err_msg=name)
        np.testing.assert_allclose(
            answers[name]["probability"], 1 / (1 + np.exp(-logits)), atol=1e-5
        )
    assert "outside the fixed table embedding" in answers["outside"]
    assert "hexadecimal" in answers["not_hex"] and "xyz" in answers["not_hex"]
    assert answers["empty"]["logit"] == []
    first, second, known = answers["unseen"]["logit"]
    assert first == second != known


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine", ["native", case("portable", release=True), case("cuda", release=True)], indirect=True
)
def test_a_model_saved_through_the_library_is_exported_from_its_config(here, engine, refused):
    import keras
    import tensorflow as tf

    inputs = {
        "city": keras.Input((), dtype="string", name="city"),
        "history": keras.Input((None,), dtype="int64", ragged=True, name="history"),
    }
    cities = keras.layers.StringLookup(vocabulary=["Oslo", "Lima"])(inputs["city"])
    tables = {
        "city": densedemo.Table("c", 2, rows=3),
        "history": densedemo.Table("h", 2, max_rows_per_worker=9),
    }
    vectors = densedemo.Embedding(tables, {"history": "mean"})(inputs | {"city": cities})
    model = keras.Model(
        inputs, keras.layers.Dense(2)(keras.ops.concatenate(list(vectors.values()), 1))
    )
    x = {
        "city": tf.constant(["Lima", "Rome", "Oslo"]),
        "history": tf.ragged.constant([[5, -9], [], [5]], tf.int64),
    }
    optimizer = densedemo.Optimizer("sgd", 1.0)
    densedemo.Trainer(model, optimizer, "mse").train_step(x, np.ones((3, 2)))
    densedemo.save("own_ckpt", model, optimizer)
    expected = model(x | {"history": x["history"] + tf.constant([[0], [0], [1]], tf.int64)})
    request = {
        "city": ["Lima", "Rome", "Oslo"],
        "history": [5, -9, 6],
        "history_lengths": [2, 0, 1],
    }
    answers = serve({"own": (export("own"), "serving_default", request)})
    np.testing.assert_allclose(answers["own"]["output"], expected, atol=1e-6)
    assert "exists already" in refused("export", "own_ckpt", "--output=own_model")
    assert set(tf.saved_model.load("own_model").signatures) == {
        "serving_default",
        "keys",
        "padded_keys",
    }


def test_a_score_that_is_not_finite_is_named_and_no_file_is_written(here, train, refused):
    data.write("data.file", np.arange(4).reshape(4, 1, 1), np.zeros(4), 9)
    data.write("new.file", np.arange(5, 9).reshape(4, 1, 1), np.zeros(4), 9)
    model = "--model=tests.support.user_models:infinite_on_key_7"
    train(model, "--global_batch_size=4", "--steps=0", "--checkpoint_dir=ckpt")
    message = refused("predict", "ckpt", model, "--data_filename=new.file", "--output=s.csv")
    assert "sample 2 of new.file is not finite" in message


def test_a_subclassed_library_model_needs_its_function_and_keeps_its_output(here, engine, refused):
    import tensorflow as tf

    from tests.support.user_models import subclassed

    data.write_table_and_ratings(here)
    reader = densedemo.Reader("lists.file", 60)
    schema, ((x, y, _),) = reader.schema, reader.train()
    model = subclassed(densedemo.ModelSpec(schema.slots, 1, 1, 1, schema.key_ranges))
    # Untrained, it would equal the model that the function builds from the same seed.
    densedemo.Trainer(model, densedemo.Optimizer("sgd", 0.2), "mse").train_step(x, y)
    expected = model(x)
    densedemo.save("own_ckpt", model, None, data=reader)
    assert "Pass --model" in refused("export", "own_ckpt", "--output=never")
    function = "--model=tests.support.user_models:subclassed"
    assert (
        data.tool(
            "predict", "own_ckpt", function, "--data_filename=lists.file", "--output=s.parquet"
        )
        == 0
    )
    np.testing.assert_allclose(pq.read_table("s.parquet")["output"], expected, atol=1e-6)
    served = tf.saved_model.load(export("own", function))
    answer = served.signatures["keys"](
        keys=tf.constant(x["keys"], tf.int64),
        floats=tf.constant(x["floats"], tf.float32),
        list_0=tf.cast(x["list_0"].values, tf.int64),
        list_0_lengths=x["list_0"].row_lengths(),
    )
    assert np.std(expected) > 1e-2
    np.testing.assert_allclose(answer["output"], expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, case(2, release=True)])
def test_predict_keeps_order_and_ids_on_any_worker_count(here, cluster, refused, workers):
    convert("table", table_rows(48, seed=1), "train", "--label=y", *COLUMNS)
    convert("table", table_rows(21, seed=2), "new", *COLUMNS)
    training = [*DLRM, "--data_filename=train.file", "--checkpoint_dir=ckpt"]
    logits = trainers_logits([*training, "--max_vocabulary_size_per_gpu=30"], "new.file")
    ids = [row["id"] for row in table_rows(21, seed=2)]
    data.tool("split-data", "--filename=new.file", "--split_num=2", "--save_prefix=part_")

    command = ["predict", "ckpt", "--batch_size=5", "--data_filename"]
    of_shards = [*command, "part_*.file", "--output=shards.parquet"]
    if workers == 1:
        assert data.tool(*of_shards) == 0
    else:
        run([*launcher("run_sok_mpi", workers), sys.executable, "-m", "densedemo", *of_shards])
    scores = pq.read_table("shards.parquet").to_pydict()
    assert list(scores) == ["id", "probability", "logit"] and scores["id"] == ids
    np.testing.assert_allclose(scores["logit"], logits, atol=2e-5)

    assert data.tool(*command, "new.file", "--output=one.csv") == 0
    with open("one.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == [{"=1+1": "'=1+1", "@x": "'@x"}.get(i, i) for i in ids]
    np.testing.assert_allclose(
        [float(r["probability"]) for r in rows], 1 / (1 + np.exp(-logits)), atol=1e-5
    )

    convert("table", table_rows(5, seed=2), "no_id", "--label=y", *COLUMNS[:-1])
    assert data.tool(*command, "no_id.file", "--output=labelled.parquet") == 0
    scores = pq.read_table("labelled.parquet").to_pydict()
    assert (scores["row"], scores["label"]) == ([0, 1, 2, 3, 4], [0, 1, 0, 1, 0])

    convert("table", table_rows(5, seed=2), "swapped", "--categorical=item,City Name", *COLUMNS[1:])
    assert "was trained on" in refused(*command, "swapped.file", "--output=never.csv")
    assert ".csv or .parquet" in refused(*command, "new.file", "--output=never.txt")
    assert "id column" in refused(*command, "new.file", "no_id.file", "--output=never.csv")
