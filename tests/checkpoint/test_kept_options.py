"""What a run takes over from its checkpoint when it does not say: the optimizer, and its tables' limits."""

import shutil

import numpy as np
import pytest

import densedemo
from densedemo import DenseDemoError
from tests.support import data, internals
from tests.support.checkpoints import assert_close, assert_identical, manifest_of, newest
from tests.support.pods import train_on_servers
from tests.support.tiers import case, on_native_kernels

SMALL = ["--dense_units=4", "--num_dense_layers=1", "--steps=8"]
CHOSEN = ["--admit_after=2", "--expire_after=3", "--table_capacity=20", "--evict=lfu"]
CHOSEN += ["--cut_every=2", "--max_waiting=99", "--table_dtype=bf16", "--optimizer=rowwise_adagrad"]
RESUME = ["--checkpoint_dir=ck", "--resume"]


@pytest.fixture
def run(here, train):
    shape = ["--global_batch_size=16", "--iter_num=8", "--slot_num=3", "--vocabulary_size=90"]
    assert data.tool("gen-data", *shape) == 0
    return lambda *flags: train(*SMALL, *flags)


def limits_in(folder):
    saved = manifest_of(newest(folder))["tables"][0]["lifetimes"]
    return saved and [saved[n] for n in ("admit_after", "expire_after", "capacity", "evict")]


@pytest.mark.slow
def test_a_resume_without_the_flags_ends_where_a_straight_run_does(run, capsys):
    run(*CHOSEN, "--checkpoint_dir=straight")
    run(*CHOSEN, *RESUME, "--stop_at_iter=3")
    run(*RESUME, "--stop_at_iter=3")
    assert "Flags changed" not in capsys.readouterr().err
    run(*RESUME)
    assert_identical(newest("ck"), newest("straight"))
    assert manifest_of(newest("ck"))["tables"][0]["lifetimes"]["tally"]["evicted"]


@pytest.mark.slow
def test_a_limit_is_changed_or_lifted_by_its_flag_and_stays_so(run):
    run(*CHOSEN, "--steps=0", "--checkpoint_dir=0")
    for day, (flags, expected) in enumerate(
        [
            ([], [2, 3, 20, "lfu"]),
            (["--expire_after=7", "--table_capacity=emb*=none"], [2, 7, None, "lru"]),
            ([], [2, 7, None, "lru"]),
            (["--admit_after=none", "--expire_after=none"], None),
            ([], None),
        ]
    ):
        run(*flags, "--steps=0", f"--init_from={day}", f"--checkpoint_dir={day + 1}")
        assert limits_in(str(day + 1)) == expected
    assert manifest_of(newest("5"))["tables"][0]["rows"] is None


@pytest.mark.release
def test_a_stock_run_refuses_a_rule_that_it_lacks_and_takes_one_that_it_has(run):
    for rule in ("lazy_adam", "adagrad"):
        run(f"--optimizer={rule}", "--steps=0", f"--checkpoint_dir={rule}")
    with pytest.raises(DenseDemoError, match="trained with lazy_adam, which --tf does not have"):
        run("--tf", "--init_from=lazy_adam")
    for flags, rule in (
        (["--init_from=lazy_adam", "--optimizer=adam"], "adam"),
        (["--init_from=adagrad"], "adagrad"),
    ):
        assert run("--tf", "--steps=0", *flags)["config"]["optimizer"] == rule


@pytest.mark.release
def test_limits_that_a_program_set_are_not_lost_to_a_runner(run):
    job = internals.prepare([*SMALL, "--table_capacity=20"])
    densedemo.save("theirs", job.trainer.model, job.optimizer)
    flags = ["--init_from=theirs", "--steps=0", "--max_vocabulary_size_per_gpu=99"]
    with pytest.raises(DenseDemoError, match=r"--table_capacity embedding=20, or .*=none"):
        run(*flags)
    run(*flags, "--table_capacity=embedding=none", "--checkpoint_dir=ck")
    assert limits_in("ck") is None


@pytest.mark.release
def test_parameter_servers_keep_them_too_although_their_workers_see_no_checkpoint(run):
    chosen = [flag for flag in CHOSEN if "dtype" not in flag]
    run(*chosen, "--checkpoint_dir=straight")
    run(*chosen, "--checkpoint_dir=half", "--stop_at_iter=3")
    shutil.copytree("half", "ck")  # this process keeps its lock
    train_on_servers(2, 1, *SMALL, *RESUME, "--sync")
    assert_close(newest("ck"), newest("straight"))


def learner(*rule):
    import keras

    keras.utils.set_random_seed(0)
    keys = keras.Input((), dtype="int64")
    vectors = densedemo.Embedding(densedemo.Table("t", 2))(keys)
    model = keras.Model(keys, keras.layers.Dense(1, name="out")(vectors))
    optimizer = densedemo.Optimizer(*rule, learning_rate=0.1, beta_2=0.9, weight_decay=0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    trainer = densedemo.Trainer(model, optimizer, "mse", run_eagerly=True)
    return model, optimizer, lambda key: trainer.train_step(np.array([key]), np.ones((1, 1), "f"))


@on_native_kernels
@pytest.mark.parametrize("rule", ["adagrad", "lazy_adam", case("adam", release=True)])
def test_an_optimizer_that_names_no_rule_takes_the_checkpoints(engine, here, rule):
    (*straight, learn), (*resumed, go_on) = learner(rule), learner()
    learn(1)
    densedemo.restore(densedemo.save("half", *straight), *resumed)
    assert [go_on(2), go_on(1)] == [learn(2), learn(1)]
    assert_identical(densedemo.save("a", *resumed), densedemo.save("b", *straight))
    assert resumed[1].get_config()["rule"] == rule


@on_native_kernels
def test_a_named_rule_holds_and_one_in_use_cannot_change(engine, here):
    (*saved, _), (*named, _), (*used, learn) = learner("adam"), learner("lazy_adam"), learner()
    densedemo.restore(densedemo.save("ck", *saved), *named)
    assert named[1].rule.name == "lazy_adam"
    learn(1)
    other = "sgd" if used[1].rule.name == "adam" else "adam"
    with pytest.raises(DenseDemoError, match=rf"already in use.*Optimizer\('{other}'\)"):
        densedemo.restore(densedemo.save("other", *learner(other)[:2]), *used)


def test_a_warm_start_names_the_state_that_it_drops(run, capsys):
    for saved in ("lazy_adam", "sgd"):
        run(f"--optimizer={saved}", "--steps=0", f"--checkpoint_dir={saved}")
    for saved, rule, is_dropped in [
        ("lazy_adam", "adam", False),
        ("lazy_adam", "adagrad", True),
        ("lazy_adam", "sgd", True),
        ("sgd", "adam", False),
    ]:
        run(f"--optimizer={rule}", "--steps=0", f"--warm_start={saved}")
        assert ("optimizer state of table embedding" in capsys.readouterr().out) == is_dropped


def test_a_changed_table_option_is_shown_as_it_is_typed(run, capsys):
    run("--admit_after=2", "--steps=0", *RESUME)
    run("--admit_after=embedding=3", "--steps=0", *RESUME)
    assert "--admit_after from 2 to 2 embedding=3" in capsys.readouterr().err
