"""The loop's flags and the built-in models, in this process as one worker."""

import numpy as np
import pytest

from densedemo.errors import DenseDemoError
from densedemo.training.config import RUNNERS, parse
from densedemo.training.loop import train
from densedemo.training.metrics import RankingMetrics
from densedemo.training.reporter import Reporter
from tests.support import data, reference
from tests.support.data import tool

TINY = ["--dense_units=8", "--num_dense_layers=1"]


@pytest.fixture
def trained(cluster, here):
    tool(
        "gen-data",
        "--global_batch_size=64",
        "--iter_num=40",
        "--vocabulary_size=100",
        "--num_floats=2",
    )

    def run(*flags, runner="run_sok_mirrored"):
        return train(parse(RUNNERS[runner], flags), cluster)

    return run


def mlp(weights, name, hidden, layers):
    for i in range(layers):
        hidden = np.maximum(hidden @ weights[f"{name}_{i}/kernel"] + weights[f"{name}_{i}/bias"], 0)
    return hidden


def loss_of(weights, hidden, labels, sample_weights=1.0):
    logits = (hidden @ weights["logit/kernel"] + weights["logit/bias"])[:, 0].astype(np.float64)
    return np.mean(sample_weights * (np.logaddexp(0, logits) - labels * logits))


def scaled_up(trained, *flags):
    """Weights large enough for every part of a model to show in its loss."""
    trained(*flags, "--steps=0", "--final_weights=w.npz")
    random = np.random.default_rng(0)
    weights = {
        n: w if n.endswith("keys") else random.normal(0, 0.5, w.shape)
        for n, w in np.load("w.npz").items()
    }
    np.savez("w.npz", **weights)
    return weights, trained(*flags, "--steps=1", "--initial_weights=w.npz")["losses"][0]


def rows(weights, table, keys):
    return weights[f"{table}/values"][np.searchsorted(weights[f"{table}/keys"], keys)]


def test_dlrm_is_the_published_model(trained, here):
    data.write_table_and_ratings(here)
    flags = ["--model=dlrm", "--bottom_mlp=6-4", "--top_mlp=7,5,1", "--data_filename=lists.file"]
    weights, loss = scaled_up(trained, *flags, "--global_batch_size=60")
    samples = data.read("lists.file")
    bags = np.split(samples["list_0"].keys, np.cumsum(samples["list_0"].lengths))[:-1]
    vectors = [mlp(weights, "bottom", np.log1p(samples["floats"]), 2)]
    vectors += [rows(weights, f"slot_{s}", samples["keys"][:, s, 0]) for s in (0, 1)]
    vectors.append(np.array([rows(weights, "list_0", bag).sum(axis=0) for bag in bags]))
    dots = [(vectors[i] * vectors[j]).sum(axis=1) for i in range(4) for j in range(i)]
    top = mlp(weights, "top", np.column_stack([vectors[0], *dots]), 2)
    assert loss == pytest.approx(
        loss_of(weights, top, samples["labels"], samples["weights"]), rel=1e-5
    )


def test_ncf_is_the_published_model(trained):
    random = np.random.default_rng(0)
    keys, labels = random.integers(0, 9, (20, 2, 1)), random.integers(0, 2, 20)
    flags = [
        "--model=ncf",
        "--global_batch_size=20",
        "--data_filename",
        data.write("pairs", keys, labels, 9),
    ]
    weights, loss = scaled_up(trained, *flags)
    (user_mf, user_mlp), (item_mf, item_mlp) = (
        [rows(weights, f"{side}_{part}", keys[:, slot, 0]) for part in ("mf", "mlp")]
        for slot, side in enumerate(("user", "item"))
    )
    assert (user_mf.shape[1], user_mlp.shape[1], weights["mlp_2/kernel"].shape) == (8, 32, (16, 8))
    hidden = np.hstack([user_mf * item_mf, mlp(weights, "mlp", np.hstack([user_mlp, item_mlp]), 3)])
    assert loss == pytest.approx(loss_of(weights, hidden, labels), rel=1e-5)


@pytest.mark.parametrize("model", ["dlrm", "ncf"])
def test_synthetic_data_xla_and_half_precision_on_the_other_models(trained, model):
    flags = [f"--model={model}", "--use_synthetic_data", "--global_batch_size=16", "--steps=3"]
    flags += ["--bottom_mlp=4", "--top_mlp=4,1", "--optimizer=sgd", "--learning_rate=0.5"]
    flags += ["--slot_num=3"] * (model == "dlrm")
    plain = trained(*flags)["losses"]
    assert len(set(plain)) == 3
    assert trained(*flags, "--precision=bf16")["losses"] == pytest.approx(plain, rel=0.05)
    assert trained(*flags, "--xla")["losses"] == pytest.approx(plain, rel=1e-5)


def test_ranking_loses_ties(engine):
    metrics = RankingMetrics(group=13)
    scores = np.array(
        [[5, *[1] * 12], [5, 5, 6, *[1] * 10], [5, *[5] * 10, 1, 1], [5, *[9] * 9, 1, 1, 1]]
    )
    metrics.update(None, scores.reshape(-1, 1), None)
    assert metrics.result() == pytest.approx(
        {"hr_at_10": 3 / 4, "ndcg_at_10": (1 + 1 / 2 + 1 / np.log2(11)) / 4}
    )


def test_rates_schedules_and_betas_reach_the_weights(trained):
    trained(*TINY, "--steps=0", "--final_weights=start.npz")
    rates = [
        "--learning_rate=0.02",
        "--embedding_learning_rate=0.05",
        "--lr_schedule=linear",
        "--warmup_steps=2",
    ]
    adam = ["--optimizer=adam", "--beta1=0.5", "--beta2=0.7", "--epsilon=0.001"]
    trained(*TINY, *rates, *adam, "--steps=6", "--stop_at_iter=5", "--final_weights=end.npz")
    start, samples = dict(np.load("start.npz")), data.read("data.file")
    model, factors = reference.DemoModel(start), [0.5, 1, 1, 0.75, 0.5]
    batches = [
        (samples["keys"][i : i + 64], samples["labels"][i : i + 64]) for i in range(0, 320, 64)
    ]
    model.train(
        batches, "adam", lambda s, table: factors[s] * (0.05 if table else 0.02), 0.5, 0.7, 1e-3
    )
    for name, expected in model.weights.items():
        reference.assert_same_change(name, start[name], np.load("end.npz")[name], expected)


def test_steps_cycle_the_data_and_shuffle_changes_the_order(trained):
    frozen = [
        *TINY,
        "--optimizer=sgd",
        "--learning_rate=1e-30",
        "--global_batch_size=1280",
        "--steps=5",
    ]
    plain, shuffled = trained(*frozen)["losses"], trained(*frozen, "--shuffle")["losses"]
    assert plain == [*plain[:2], *plain[:2], plain[0]]
    assert len({*shuffled, *plain}) == 7
    assert sum(shuffled[2:4]) == pytest.approx(sum(plain[:2]), rel=1e-6)


def test_training_stops_at_the_target(trained, capsys):
    flags = [*TINY, "--learning_rate=0.02", "--eval_fraction=0.2", "--epochs=3", "--eval_every=4"]
    record = trained(*flags, "--target_metric=auc=0.75")
    *earlier, last = record["evaluations"]
    assert [e["step"] for e in record["evaluations"]] == list(
        range(4, len(record["losses"]) + 1, 4)
    )
    assert max(e["metrics"]["auc"] for e in earlier) < 0.75 <= last["metrics"]["auc"]
    assert (record["target"]["step"], record["target"]["seconds"]) == (
        last["step"],
        last["seconds"],
    )
    assert f"Reached auc=0.75 after {last['step']} steps, in " in capsys.readouterr().out
    missed = trained(*flags, "--target_metric=logloss=0.01", "--stop_at_iter=6")
    assert ([e["step"] for e in missed["evaluations"]], missed["target"]["reached"]) == (
        [4, 6],
        False,
    )


def test_adam_warns_above_a_million_rows(trained, capsys):
    for rule, warnings in (("adam", 1), ("lazy_adam", 0)):
        trained(*TINY, "--steps=2", "--vocabulary_size=1000001", f"--optimizer={rule}")
        assert capsys.readouterr().err.count("steps all 1,000,001 rows") == warnings


def test_a_lopsided_table_is_reported(capsys):
    Reporter(speaks=True).rows({"a": [10, 59, 10], "b": [11, 0, 0]}, "sgd")
    assert not capsys.readouterr().err
    Reporter(speaks=True).rows({"a": [10, 60, 10], "b": [10, 0, 0]}, "sgd")
    assert "Worker 1 holds 60 rows, and the mean is 30" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--slot_num=11"], "--slot_num=11 contradicts"),
        (["--nnz_per_slot=1"], "give --nnz_per_slot=2"),
        (["--vocabulary_size=99"], "Raise it to 100"),
        (["--global_batch_size=9999"], "too few for one batch"),
        (["--data_filename=none"], "does not exist"),
        (["--output_dir=data.file"], "cannot write"),
        (["--initial_weights=data.file"], "cannot read data.file as an .npz"),
        (["--eval_every=3"], "--eval_fraction"),
        (["--eval_fraction=0.1", "--target_metric=hr_at_10=0.5"], "gives auc, accuracy, logloss"),
        (["--model=dlmr"], "unknown --model"),
        (["--model=no_such_package.models:build"], "cannot be imported"),
        (["--model=tests.support.user_models:absent"], "has no function"),
        (["--model=tests.support.user_models:two_outputs"], "one logit a sample"),
        (["--model=ncf"], "convert movielens"),
        (["--model=dlrm", "--bottom_mlp=9,8", "--embedding_vec_size=4"], "must end in the width"),
        (["--vocabulary_size=99000000000"], "does not fit in memory.*optimizer state"),
        (["--memory_limit_gb=0.1"], "limit is 0.1 GB"),
    ],
)
def test_flags_that_do_not_fit_the_data(trained, flags, phrase):
    with pytest.raises(DenseDemoError, match=phrase):
        trained(*TINY, *flags)


def test_run_tf_names_the_flag_that_gives_a_key_range(trained):
    data.write_numbered("raw.file", 0, 9)
    with pytest.raises(DenseDemoError, match="--buckets_per_slot"):
        trained("--data_filename=raw.file", runner="run_tf")


def test_a_tutorial_pickle_trains_like_our_file(trained):
    samples = data.read("data.file")
    data.write_pickle("pickled.file", samples["keys"].astype(np.int64), samples["labels"])
    flags = [*TINY, "--steps=3", "--global_batch_size=64"]
    assert trained(*flags, "--data_filename=pickled.file")["losses"] == trained(*flags)["losses"]
