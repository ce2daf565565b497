"""Vectors, crosses, weighed lists and unknown labels: in the models, on any worker count, and served."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import densedemo
from densedemo import DenseDemoError
from densedemo.data.converters.cached_logs import ConvertedLog
from densedemo.data.format.datafile import open_data_file
from densedemo.training.inputs.tensors import as_batch
from tests.support import data, internals, lake
from tests.support.jobs import ALONE, HOROVOD, MIRRORED, MPI, THREE
from tests.support.tiers import case, on_native_kernels

LOG = ["--features=lake.toml", "--data_filename=lake", "--global_batch_size=12", "--shuffle"]
WIDE = [
    "--model=wide_and_deep",
    "--wide_and_deep_mlp=4",
    "--embedding_vec_size=2",
    "--learning_rate=0.05",
]
TRAINING = [*LOG, *WIDE, "--eval_where=day==2024-05-03", "--epochs=2"]


def train_with_own_cache(flags):
    """All processes share a new cache. The record also has the parts that this one has converted."""
    out, runner, *flags = flags
    with (
        lake.own_cache(out),
        mock.patch.object(
            ConvertedLog, "_convert", autospec=True, side_effect=ConvertedLog._convert
        ) as spy,
    ):
        return internals.train(flags, runner) | {
            "converted": [c.args[1].path for c in spy.call_args_list]
        }


def job_on(cluster):
    return cluster.job("lake", "{out}", cluster.runner, *TRAINING, program=train_with_own_cache)


@pytest.mark.parametrize(
    ("alone", "job"),
    [case(job_on(ALONE), job_on(c), release=c != THREE) for c in (THREE, MPI, MIRRORED, HOROVOD)],
)
def test_the_worker_count_changes_nothing_and_each_part_is_converted_once(launched, alone, job):
    expected, records = launched.record(alone), launched.records(job)
    np.testing.assert_allclose(records[0]["losses"], expected["losses"], rtol=1e-5)
    assert records[0]["metrics"] == pytest.approx(expected["metrics"], rel=1e-4, nan_ok=True)
    converted = sorted(path for record in records for path in record["converted"])
    assert converted == [f"lake/day={day}/part-0.parquet" for day in lake.DAYS]


@on_native_kernels
@pytest.mark.parametrize("weighted", [False, True])
def test_an_unknown_label_is_left_out_of_its_own_loss_and_metrics(engine, own_cache, weighted):
    import keras

    rows = [
        row | {"w": 1 + i % 3 - 2 * (i % 9 == 1), "x": i / 30 - 1}
        for i, row in enumerate(lake.rows())
    ]
    features = {"label": "click,buy", "categorical": "user", "numeric": "x"}
    features |= {"weight": "w"} if weighted else {}
    reader = densedemo.Reader(lake.write("log", rows), 60, features=features, eval_files="log")
    inputs = {"x": reader.spec.input("x")}
    logits = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")(inputs["x"])
    model = keras.Model(inputs, {"click": logits, "buy": logits * 2})

    losses, slopes, aucs = [], [], []
    for label, factor in (("click", 1), ("buy", 2)):
        known = [row for row in rows if row[label] is not None]
        x, y, w = np.array(
            [(factor * r["x"], r[label], r["w"] if weighted else 1) for r in known]
        ).T
        losses.append(np.mean(w * (np.logaddexp(0, x) - y * x)))
        slopes.append(np.mean(w * (1 / (1 + np.exp(-x)) - y) * x))
        aucs.append(roc_auc_score(y, x, sample_weight=w))
    trainer = densedemo.Trainer(model, densedemo.Optimizer("sgd", 1.0), reader.losses)
    metrics = trainer.evaluate(reader.evaluation())
    assert [metrics["auc/click"], metrics["auc/buy"]] == pytest.approx(aucs)
    x, y, weights = next(reader.evaluation())
    model.compile(densedemo.Optimizer("sgd"), reader.losses)
    assert model.test_on_batch({"x": x["x"]}, y, weights)[0] == pytest.approx(sum(losses), rel=1e-5)
    assert trainer.train_step(x, y, weights) == pytest.approx(sum(losses), rel=1e-5)
    assert model.get_weights()[0].item() == pytest.approx(1 - sum(slopes), rel=1e-5)

    accumulating = densedemo.Optimizer(
        "sgd", dense=keras.optimizers.SGD(gradient_accumulation_steps=2)
    )
    with pytest.raises(DenseDemoError, match="'buy' is sometimes unknown"):
        densedemo.Trainer(model, accumulating, reader.losses).train_step(x, y, weights)


@on_native_kernels
def test_kerass_metrics_never_count_unknown_labels(engine, own_cache):
    import keras

    features = {"label": "click,buy", "categorical": "user"}
    reader = densedemo.Reader(
        lake.write("log", lake.rows()), 25, features=features, eval_files="log"
    )
    inputs = reader.spec.inputs()
    model = keras.Model(inputs, reader.spec.outputs(reader.spec.embed(inputs, width=4).joined()))
    accuracy = keras.metrics.BinaryAccuracy(threshold=0.0)
    for stated in ({"metrics": {"buy": (accuracy,)}}, {"weighted_metrics": {"buy": "mse"}}):
        model.compile(densedemo.Optimizer(), reader.losses, run_eagerly=True, **stated)
        with pytest.raises(DenseDemoError, match=r"'buy' is sometimes unknown.*KnownLabelsMetric"):
            model.evaluate(reader.evaluation(), verbose=0)
    entropy = keras.metrics.BinaryCrossentropy(from_logits=True)
    model.compile(
        densedemo.Optimizer(),
        reader.losses,
        metrics={"buy": [densedemo.KnownLabelsMetric(accuracy)], "click": ["mse"]},
        weighted_metrics={"buy": densedemo.KnownLabelsMetric(entropy)},
    )
    logs = model.evaluate(reader.evaluation(), verbose=0, return_dict=True)
    pairs = np.concatenate(
        [np.hstack([y["buy"], model(x)["buy"]]) for x, y, _ in reader.evaluation()]
    )
    y, z = pairs[~np.isnan(pairs[:, 0])].T
    assert logs["buy_binary_accuracy"] == pytest.approx(np.mean((z > 0) == y))
    assert logs["buy_binary_crossentropy"] == pytest.approx(
        np.mean(np.logaddexp(0, z) - y * z), rel=1e-5
    )


SMALL = {
    "dlrm": ["--bottom_mlp=2", "--top_mlp=4,1"],
    "dcnv2": ["--dcnv2_bottom=4", "--dcnv2_top=4", "--dcnv2_rank=2"],
    "deepfm": ["--deepfm_mlp=4"],
    "wide_and_deep": ["--wide_and_deep_mlp=8"],
    "mmoe": [],
    "esmm": ["--esmm_tower=8"],
    "din": ["--din_top=8"],
    "dien": ["--din_top=8"],
    "dssm": ["--dssm_item=item,picture"],
}


@pytest.mark.parametrize("name", SMALL)
def test_every_model_of_named_features_reads_vectors_and_weights(cluster, here, name):
    import tensorflow as tf

    lake.write("log", [row | {"buy": row["buy"] or 0} for row in lake.rows()])
    flags = [
        "--label=click,buy",
        "--categorical=user,item",
        "--multi_valued=tags,seen",
        "--share=item,seen",
    ]
    lake.columns(
        "log", *flags, "--vector=picture", "--list_weights=tags=scores", "--cross=user,tags"
    )
    flags = ["--data_filename=columns.file", "--global_batch_size=12", "--embedding_vec_size=2"]
    job = internals.prepare([*flags, f"--model={name}", *SMALL[name]])
    x = next(job.reader.train())[0]

    def output(**changed):
        outputs = job.trainer.model({name: (x | changed)[name] for name in job.trainer.model.input})
        return outputs["score" if name == "dssm" else "click"].numpy()

    plain = output()
    assert not np.array_equal(plain, output(picture=x["picture"] + 3))
    assert not np.array_equal(plain, output(scores=tf.square(x["scores"])))
    tables = {table.name for table in job.run.tables}
    assert ("user_x_tags" in tables) == (name != "wide_and_deep")
    assert ("wide_user_x_tags" in tables) == (name in ("wide_and_deep", "deepfm"))


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--model=esmm"], "blank where there was no click"),
        (["--model=dssm"], "user_x_item combines the item's with others"),
    ],
)
def test_a_model_refuses_what_it_would_learn_wrongly(cluster, here, flags, phrase):
    lake.converted(lake.write_days("lake"))
    with pytest.raises(DenseDemoError, match=phrase):
        internals.prepare(["--data_filename=out.file", "--global_batch_size=12", *flags])


@pytest.mark.parametrize(
    "flags", [[], ["--buckets_per_slot=50", "--edges=price=5,9", "--cross=price,seen,tags"]]
)
def test_the_exported_converter_gives_the_converters_batch(cluster, here, flags):
    import tensorflow as tf

    from densedemo.serving.signatures import RawValues

    rows = lake.rows()
    rows[1] |= {"tags": "x||y|0|z", "scores": "1|2|3|4|5"}
    rows[2] |= {"tags": "['p', 'q']", "scores": "[ 0.5  1.  ]"}
    rows[3] |= {"tags": "p|NA|", "scores": "1e-2|NA|"}
    texts = [
        {n: c if n in ("picture", "price") else lake.as_text(c) for n, c in r.items()} for r in rows
    ]
    lake.converted(lake.write("log", texts), "--padding=tags=0", "--max_length=tags=2", *flags)
    file = open_data_file("out.file")
    prepare = RawValues(file.schema, {}).inputs().prepare
    request = {name: tf.constant(cells) for name, cells in as_request(rows).items()}
    served, (expected, *_) = prepare(request), as_batch(file.read(slice(0, 60)), file.schema)
    assert served.keys() == expected.keys()
    for name, tensor in expected.items():
        lists = [
            t.to_list() if isinstance(t, tf.RaggedTensor) else t.numpy().tolist()
            for t in (served[name], tensor)
        ]
        assert lists[0] == lists[1], name
    for picture in ([1.0], [1.0, 2.0], [np.inf, 1, 1]):
        with pytest.raises(tf.errors.InvalidArgumentError, match="picture needs 3 finite numbers"):
            prepare({n: t[5:6] for n, t in request.items()} | {"picture": tf.constant([picture])})
    for scores in ("1|2", "-1", "", "x"):
        with pytest.raises(tf.errors.InvalidArgumentError, match="a weight of 0 or more for each"):
            prepare({n: t[5:6] for n, t in request.items()} | {"scores": tf.constant([scores])})


def as_request(rows):
    texts = {
        n: [lake.as_text(r[n]) for r in rows]
        for n in ("user", "item", "day", "tags", "scores", "seen")
    }
    numbers = {
        n: [np.nan if r[n] is None else float(r[n]) for r in rows] for n in ("price", "member")
    }
    return texts | numbers | {"picture": [row["picture"] or [np.nan] * 3 for row in rows]}


@pytest.mark.slow
def test_the_served_model_scores_as_predict_does(train, own_cache):
    import tensorflow as tf

    lake.write_all(Path())
    train(*LOG, *WIDE, "--checkpoint_dir=ckpt", "--run_eagerly")
    # Today's part has no labels yet.
    today = [
        {n: cell for n, cell in row.items() if n not in ("click", "buy", "day")}
        for row in lake.rows()[:9]
    ]
    lake.write("lake/day=2024-05-04/part-0.parquet", today)
    assert data.tool("predict", "ckpt", "--data_filename=lake", "--output=scores.parquet") == 0
    assert data.tool("export", "ckpt", "--output=served") == 0
    scores = pq.read_table("scores.parquet").to_pydict()
    assert scores["buy_label"] == [row["buy"] for row in lake.rows()] + [None] * 9
    request = as_request(lake.rows() + [row | {"day": "2024-05-04"} for row in today])
    served = tf.saved_model.load("served")
    answer = served.signatures["serving_default"](**{n: tf.constant(c) for n, c in request.items()})
    with pytest.raises(tf.errors.InvalidArgumentError, match="picture needs 3"):
        short = request | {"picture": [[1.0]] * len(request["picture"])}
        served.signatures["serving_default"](**{n: tf.constant(c) for n, c in short.items()})
    for name in ("click_logit", "buy_logit"):
        np.testing.assert_allclose(answer[name], scores[name], rtol=1e-5, atol=1e-6)
    assert (
        json.loads(Path("ckpt/step-000000005/checkpoint.json").read_text())["notes"]["data"][
            "schema"
        ]["version"]
        == 3
    )
