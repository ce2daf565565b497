"""The model zoo against its papers, on several workers, and from training to a served model."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support import checkpoints, data, feed
from tests.support.jobs import ALONE, BASELINE, HOROVOD, MIRRORED, MPI_OVER_TENSORFLOW, THREE
from tests.support.tiers import case

SMALL = [
    "--embedding_vec_size=3",
    "--wide_and_deep_mlp=5,4",
    "--deepfm_mlp=5,4",
    "--dcnv2_bottom=4",
    "--dcnv2_crosses=2",
    "--dcnv2_rank=2",
    "--dcnv2_top=5",
    "--mmoe_experts=3",
    "--mmoe_expert=5,4",
    "--mmoe_tower=3",
    "--esmm_tower=5,4",
    "--din_attention=5,4",
    "--din_top=6,4",
    "--dien_auxiliary=5,4",
    "--dssm_tower=6,4",
    "--dssm_temperature=0.5",
    "--dssm_item=video,topic,tags,duration",
    "--bottom_mlp=3",
    "--top_mlp=4,1",
    "--optimizer=sgd",
]
MODELS = ["din", "dien", "wide_and_deep", "deepfm", "dcnv2", "mmoe", "esmm", "dssm"]
# `make test` holds these models to one worker's answer on two workers. DIEN has all of DIN's layers.
USUAL_PAIR = {"dien": MIRRORED, "mmoe": MIRRORED, "dssm": MIRRORED}


@pytest.fixture
def run(train, here):
    feed.write(here)
    return lambda model, *flags: train(
        f"--model={model}", "--data_filename=feed.file", *SMALL, *flags
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_loss_and_gradients_are_the_papers(run, model):
    from tests.models.papers import Papers

    flags = [
        "--global_batch_size=20",
        "--steps=1",
        "--learning_rate=1",
        "--final_weights=after.npz",
    ]
    run(model, *flags, "--run_eagerly")  # only for the names, shapes and keys of its weights
    random, weights = np.random.default_rng(1), dict(np.load("after.npz"))
    for name, array in weights.items():
        if not name.endswith("/keys"):
            weights[name] = random.normal(0, 0.5, array.shape).astype("f") * ("counts" not in name)
            weights[name] = array if "moving" in name or "standard" in name else weights[name]
    assert weights["standard_log_duration/mean"] == pytest.approx(
        data.read("feed.file")["floats"].mean()
    )
    np.savez("before.npz", **weights)
    (loss,) = run(model, *flags, "--initial_weights=before.npz")["losses"]
    samples = {name: column[np.arange(90) < 20] for name, column in data.read("feed.file").items()}
    expected, gradients = Papers(weights, samples).loss_and_gradients(model)
    assert loss == pytest.approx(expected, rel=1e-5)
    after = np.load("after.npz")
    assert set(gradients) == {
        n for n in after if not any(w in n for w in ("/keys", "moving", "counts", "standard"))
    }
    for name, gradient in gradients.items():
        assert np.abs(gradient).max() > 1e-5, f"{name} has hardly any gradient to compare"
        slack = 2e-4 * np.abs(gradient).max() + 2e-7
        np.testing.assert_allclose(weights[name] - after[name], gradient, atol=slack, err_msg=name)


def jobs(model, cluster, batch_size=20):
    flags = [f"--model={model}", *SMALL, "--learning_rate=0.05", "--steps=3", "--eval_fraction=0.3"]
    flags += [
        "--data_filename=feed_buckets.file",
        f"--global_batch_size={batch_size}",
        "--checkpoint_dir={out}",
    ]
    return [each.job(f"zoo {model} {batch_size}", *flags) for each in (ALONE, cluster)]


@pytest.mark.parametrize(
    ("alone", "together"),
    [
        *(case(*jobs(m, THREE), release=True) for m in MODELS),
        *(
            case(*jobs(m, THREE, batch_size=2), release=True) for m in ("din", "dssm")
        ),  # a worker has none
        *(
            case(*jobs(m, cluster), release=cluster != USUAL_PAIR.get(m))
            for cluster in (BASELINE, MIRRORED, HOROVOD, MPI_OVER_TENSORFLOW)
            for m in MODELS
        ),
    ],
)
def test_any_runner_and_worker_count_gives_one_workers_answer(launched, alone, together):
    ours, theirs = launched.record(together), launched.record(alone)
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=2e-4)
    assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=1e-3)
    saved, expected = (
        checkpoints.contents(checkpoints.newest(launched.output(j))) for j in (together, alone)
    )
    for name, array in expected.items():
        np.testing.assert_allclose(saved[name], array, rtol=1e-3, atol=2e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [case(m, release=m not in ("din", "esmm")) for m in (*MODELS, "dlrm")]
)
def test_a_model_resumes_and_serves_the_scores_of_predict_from_raw_values(run, model, capsys):
    import tensorflow as tf

    flags = ["--global_batch_size=20", "--steps=3", "--optimizer=lazy_adam", "--learning_rate=0.05"]
    flags.append("--run_eagerly")  # a few steps cost less than tracing one
    first, rest = (
        run(model, *flags, "--checkpoint_dir=ck", "--resume", f"--stop_at_iter={n}") for n in (2, 3)
    )
    assert first["losses"] + rest["losses"] == run(model, *flags)["losses"]
    capsys.readouterr()
    assert (
        data.tool("plan", "--json", f"--model={model}", "--data_filename=feed.file", *SMALL, *flags)
        == 0
    )
    assert "video" in json.loads(capsys.readouterr().out)["tables"]
    assert (
        data.tool("predict", "ck", "--data_filename=feed.parquet", "--output=scores.parquet") == 0
    )
    assert data.tool("export", "ck", "--output=served") == 0
    scores, served = pq.read_table("scores.parquet").to_pydict(), tf.saved_model.load("served")
    answer = served.signatures["serving_default"](**feed.request())
    outputs = set(scores) - {"row", "click_label", "like_label"}
    assert outputs >= ({"score"} if model == "dssm" else {"click_probability", "like_logit"})
    assert scores["like_label"] == feed.columns()["like"]
    for name in outputs:
        np.testing.assert_allclose(answer[name], scores[name], atol=1e-5, err_msg=name)


@pytest.mark.slow
def test_two_towers_serve_apart_and_give_each_items_vector(run):
    import tensorflow as tf

    run(
        "dssm",
        "--global_batch_size=20",
        "--checkpoint_dir=ck",
        "--dssm_item=video,topic",
        "--run_eagerly",
    )
    pq.write_table(pq.read_table("feed.parquet", columns=["topic", "video"]), "catalog.parquet")
    assert (
        data.tool(
            "predict",
            "ck",
            "--item_vectors",
            "--data_filename=catalog.parquet",
            "--output=v.parquet",
        )
        == 0
    )
    assert data.tool("export", "ck", "--output=served") == 0
    served, request, items = (
        tf.saved_model.load("served"),
        feed.request(),
        pq.read_table("v.parquet").to_pydict(),
    )
    scores = served.signatures["serving_default"](**request)["score"]
    of_item = {name: request.pop(name) for name in ("video", "topic")}
    query, item = (
        served.signatures["query"](**request)["query"],
        served.signatures["item"](**of_item)["item"],
    )
    np.testing.assert_allclose(np.sum(query * item, axis=1) / 0.5, scores, atol=1e-5)
    assert sorted(map(int, items["video"])) == list(range(12))
    by_video = dict(zip(map(int, items["video"]), items["vector"], strict=True))
    np.testing.assert_allclose(
        [by_video[video] for video in feed.columns()["video"]], item, atol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [case(m, release=m not in ("din", "deepfm")) for m in MODELS if m != "esmm"]
)
def test_synthetic_data_and_half_precision(train, here, with_bfloat16, model):
    flags = [
        f"--model={model}",
        *SMALL,
        "--use_synthetic_data",
        "--global_batch_size=16",
        "--steps=2",
    ]
    flags = [flag for flag in flags if "dssm_item" not in flag] + ["--slot_num=3"]
    plain = train(*flags, "--run_eagerly")["losses"]
    assert train(*flags, "--precision=bf16")["losses"] == pytest.approx(plain, rel=0.1)


@pytest.mark.parametrize(
    ("model", "flags", "phrase"),
    [
        ("din", ["--history=tags"], "'tags' is none"),
        ("din", ["--xla"], "Leave out --xla"),
        ("dssm", ["--dssm_item=tags"], "the item's id, one of topic, user, video"),
        ("dssm", ["--dssm_item=video,colour"], "no feature 'colour'"),
        ("densedemo", [], "--model=dlrm"),
        ("mmoe", ["--loss_weights=share=2"], "'share'; the model learns click, like"),
        ("mmoe", ["--table_l2=vidoe=0.1"], "'vidoe'; the model has topic, user, video, tags"),
        ("mmoe", ["--eval_fraction=0.2", "--target_metric=auc=0.9"], "auc/click, gauc/click"),
    ],
)
def test_what_does_not_fit_the_data_is_named(run, model, flags, phrase):
    from densedemo import DenseDemoError

    with pytest.raises(DenseDemoError, match=phrase):
        run(model, "--global_batch_size=20", *flags)


@pytest.mark.slow
def test_lists_that_do_not_belong_together_fail_the_step(run):
    from densedemo import DenseDemoError

    columns = [
        "--label=click",
        "--categorical=video,topic",
        "--multi_valued=seen,tags",
        "--share=video,seen",
        "--disjoint=tags",
    ]
    assert (
        data.tool(
            "convert", "table", "feed.parquet", *columns, "--share=topic,tags", "--output=feed.file"
        )
        == 0
    )
    with pytest.raises(DenseDemoError, match=r"seen and tags.*different lengths.*--history"):
        run("din", "--global_batch_size=20")
    assert (
        len(run("din", "--global_batch_size=20", "--history=seen", "--run_eagerly")["losses"]) == 4
    )
