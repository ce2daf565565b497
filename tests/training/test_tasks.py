"""Several labels, exact metrics, shared tables and warm starts, through the library."""

import sys
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

import densedemo
from densedemo import DenseDemoError
from tests.support import checkpoints, data, feed
from tests.support.fork_server import forked
from tests.support.processes import launcher, run
from tests.support.tiers import case, on_native_kernels

MMOE = [
    "--model=mmoe",
    "--mmoe_experts=1",
    "--mmoe_expert=4",
    "--mmoe_tower=3",
    "--global_batch_size=30",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runner", "workers"),
    [
        ("run_sok_mpi", 3),
        case("run_sok_mirrored", 3, release=True),
        case("run_sok_horovod", 2, release=True),
    ],
)
def test_metrics_and_layers_span_uneven_workers(runner, workers):
    command = [*launcher(runner, workers), sys.executable, "-m", "tests.support.task_checks"]
    devices = {"DENSEDEMO_NUM_DEVICES": str(workers)} if runner == "run_sok_mirrored" else {}
    assert "All checks passed" in run(command, **devices, **forked()).stdout


@on_native_kernels
@pytest.mark.parametrize(
    ("loss", "options", "metrics", "phrase"),
    [
        (
            {"a": "mse", "c": "mse"},
            {},
            None,
            "a loss for 'c', but no such label: there is only a, b, wide",
        ),
        ({"a": "mse", "b": "mse"}, {}, None, "a loss for 'b', but no such output"),
        ({"a": "mse"}, {"loss_weights": {"z": 1}}, None, "loss_weights name 'z'"),
        (
            {"wide": "mse"},
            {},
            None,
            r"label 'wide' has the shape \(None, 1\), and its output \(None, 2\)",
        ),
        ({"a": "mse"}, {}, ["f1"], "unknown metric 'f1'"),
        ({"a": "mse"}, {}, ["gauc"], "each sample's user"),
        ({"a": "mse"}, {}, ["logloss"], "a logit or a probability"),
        ({"a": "mse"}, {}, ["auc"], "label 'a' has other values"),
        ({"a": "mse"}, {}, {"b": ["rmse"]}, "metrics names 'b'"),
    ],
)
def test_a_wrong_label_or_metric_is_named(engine, loss, options, metrics, phrase):
    import keras

    given = keras.Input((1,))
    model = keras.Model(
        given, {"a": keras.layers.Dense(1)(given), "wide": keras.layers.Dense(2)(given)}
    )
    batch = np.ones((2, 1)), dict.fromkeys(("a", "b", "wide"), np.full((2, 1), 0.5))
    trainer = densedemo.Trainer(model, densedemo.Optimizer("sgd"), loss, **options)
    with pytest.raises(DenseDemoError, match=phrase):
        trainer.evaluate([batch], metrics) if metrics else trainer.train_step(*batch)


def convert(*flags):
    assert data.tool("convert", "table", "feed.parquet", *flags, "--output=data.file") == 0


@on_native_kernels
@pytest.mark.parametrize("flags", [[], ["--by_name"], ["--share=video,seen"]])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_table_for_columns_that_were_salted_apart_is_refused(engine, here, flags, mixed):
    import keras

    feed.write(here)
    convert("--label=click", "--categorical=user,video", "--multi_valued=seen", *flags)
    reader, videos = (
        densedemo.Reader("data.file", 90),
        densedemo.Table("videos", 2, mixed_ids=mixed),
    )
    inputs = reader.spec.inputs()
    keys = (
        [inputs["video"], inputs["seen"]] if flags else [inputs["keys"][:, 1, 0], inputs["list_0"]]
    )
    item, history = densedemo.Embedding([videos, videos], [None, "mean"])(keys)
    model = keras.Model(inputs, keras.layers.Dense(1)(item * history))
    steps = densedemo.Trainer(model, densedemo.Optimizer(), reader.losses).train(reader.train())
    if mixed or flags == ["--share=video,seen"]:
        assert len(list(steps)) == 1
    else:
        with pytest.raises(DenseDemoError, match=r"--share video,seen.*mixed_ids=True"):
            list(steps)


@on_native_kernels
def test_fit_takes_a_reader_and_each_label_gets_the_metrics_that_suit_it(engine, here):
    import keras

    feed.write(here)
    convert("--label=click", "--real_label=watched", "--categorical=video", "--multi_valued=seen")
    reader = densedemo.Reader("data.file", 30, eval_fraction=1 / 3)
    inputs = reader.spec.inputs()
    model = keras.Model(inputs, reader.spec.outputs(reader.spec.embed(inputs, 2).joined()))
    model.compile(densedemo.Optimizer(), reader.losses)
    metrics = densedemo.MetricsCallback(reader, ["auc", "rmse"])
    logs = model.fit(
        reader.train(2), steps_per_epoch=2, epochs=2, callbacks=[metrics], verbose=0
    ).history
    assert {name for name in logs if "val_" in name} == {"val_auc/click", "val_rmse/watched"}
    assert int(model.optimizer.iterations) == 4


def test_an_output_that_misspells_its_label_is_refused(here):
    from densedemo.data.format.datafile import open_data_file
    from densedemo.training.tasks import check_outputs

    feed.write(here)
    outputs = dict.fromkeys(("Click", "like"), np.zeros((2, 1)))
    with pytest.raises(
        DenseDemoError, match="'Click', which would not be trained: the label is 'click'"
    ):
        check_outputs(
            "own", SimpleNamespace(layers=[]), outputs, open_data_file("feed.file").schema
        )


@pytest.mark.slow
def test_a_real_label_and_raw_values_from_the_log_to_the_signature(train, here):
    import tensorflow as tf

    feed.write(here)
    columns = [
        "--label=click",
        "--real_label=watched",
        "--categorical=video",
        "--multi_valued=seen",
        "--group=user",
    ]
    convert(
        *columns,
        "--share=video,seen",
        "--edges",
        "price=1,2.5",
        "--max_length=seen=2",
        "--newest_first=seen",
    )
    record = train(*MMOE, "--eval_fraction=0.3", "--checkpoint_dir=ck", "--keep_best=rmse/watched")
    assert {"gauc/click", "ne/click", "rmse/watched"} < set(record["metrics"])
    assert data.tool("predict", "ck", "--data_filename=data.file", "--output=s.parquet") == 0
    assert data.tool("export", "ck", "--output=served") == 0
    scores, served = pq.read_table("s.parquet").to_pydict(), tf.saved_model.load("served")
    errors = np.subtract(scores["watched_prediction"], scores["watched_label"])[63:]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(record["metrics"]["rmse/watched"], rel=1e-5)
    answer = served.signatures["serving_default"](**feed.request(["video", "seen", "price"]))
    assert set(answer) == {"click_probability", "click_logit", "watched_prediction"}
    for name, values in answer.items():
        np.testing.assert_allclose(values, scores[name], atol=1e-6)

    assert (
        data.tool(
            "export-table", "ck", "--table=video", "--raw_ids=feed.parquet", "--output=t.parquet"
        )
        == 0
    )
    table = pq.read_table("t.parquet").to_pydict()
    keys = dict(
        zip(
            map(str, feed.columns()["video"]),
            data.read("data.file")["keys"][:, 1, 0].tolist(),
            strict=True,
        )
    )
    assert dict(zip(table["id"], table["key"], strict=True)) == keys


@pytest.mark.slow
def test_a_warm_start_takes_what_fits_and_says_what_did_not(train, here, capsys):
    feed.write(here)
    convert("--label=click,like", "--categorical=user,video")
    train(*MMOE, "--checkpoint_dir=old")
    convert(
        "--label=click",
        "--real_label=watched",
        "--categorical=video,topic,day",
        "--multi_valued=seen",
        "--share=video,seen",
    )
    with pytest.raises(DenseDemoError, match=r"'user' is ids of user in old.*absent"):
        train(*MMOE, "--init_from=old")
    capsys.readouterr()
    train(*MMOE, "--warm_start=old", "--steps=0", "--checkpoint_dir=new")
    taken, fresh, unused = (line for line in capsys.readouterr().out.splitlines() if "aken" in line)
    assert taken.endswith("table video, layer tower_click_0, layer logit_click")
    assert "table topic (new)" in fresh and "layer expert_0_0 (its shape has changed)" in fresh
    assert "table user" in unused and "layer tower_like_0" in unused
    old, new = (checkpoints.contents(checkpoints.newest(folder)) for folder in ("old", "new"))
    for name in ("video/keys", "video/values", "video/velocity", "weights/tower_click_0/kernel"):
        np.testing.assert_array_equal(new[name], old[name])
    assert "topic/keys" not in new


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "phrase"),
    [
        (
            ["--by_name", "--buckets_per_slot=9"],
            ["--by_name"],
            "'user'.*were ids of user in 9 buckets",
        ),
        (
            [],
            ["--categorical=topic"],
            "'slot_0'.*ids of topic in place 0.*were ids of user in place 0",
        ),
        (["--edges=price=1"], ["--edges=price=2"], "'price'.*were buckets of price at 1.0"),
    ],
)
def test_a_table_whose_keys_mean_something_else_is_refused(train, here, before, after, phrase):
    feed.write(here)
    convert("--label=click", *before, "--categorical=user,video")
    train(*MMOE, "--checkpoint_dir=old", "--steps=0")
    convert("--label=click", *after, "--categorical=user,video")
    with pytest.raises(DenseDemoError, match=f"the keys of table {phrase}"):
        train(*MMOE, "--warm_start=old")
