"""The loop's flags, in this process as one worker."""

from pathlib import Path

import numpy as np
import pytest

from densedemo.errors import DenseDemoError
from tests.support import data, reference

TINY = ["--dense_units=8", "--num_dense_layers=1"]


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
        (["--model=tests.support.user_models:sigmoid_op"], "ends in a sigmoid"),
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


def test_a_last_layers_sigmoid_is_not_applied_twice(trained):
    for name in ("linear", "sigmoid_layer"):
        flags = [f"--checkpoint_dir={name}", "--steps=5", "--eval_fraction=0.1"]
        metrics = trained(f"--model=tests.support.user_models:{name}", *flags)["evaluations"][-1]
        scoring = [f"--model=tests.support.user_models:{name}", "--data_filename=data.file"]
        assert not data.tool("predict", name, *scoring, f"--output={name}.csv")
        Path(f"{name}.txt").write_text(str(metrics["metrics"]))
    for kind in ("csv", "txt"):
        assert Path(f"linear.{kind}").read_text() == Path(f"sigmoid_layer.{kind}").read_text()
