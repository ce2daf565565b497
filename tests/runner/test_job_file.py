"""`--config`, and the `run.toml` that repeats a run."""

import json
import os
import re
import tomllib
from pathlib import Path

import pytest

from densedemo.errors import DenseDemoError
from tests.support import feed, internals
from tests.support.data import tool

JOB = """
model = "dlrm"
data_filename = "a.file"
where = ["day<3", "tab==1"]
epochs = 2
shuffle = true
learning_rate = 1e-2
top_mlp = [8, 1]
bottom_mlp = "4,2"
target_metric = "auc=0.8"
table_optimizer = { "wide_*" = "ftrl", user = "sgd" }
admit_after = 2
dgx_a100 = true
"""
FLAGS = """--model dlrm --data_filename a.file --where day<3 --where tab==1 --epochs 2 --shuffle
--learning_rate 0.01 --top_mlp 8,1 --bottom_mlp 4,2 --target_metric auc=0.8
--table_optimizer wide_*=ftrl user=sgd --admit_after 2 --affinity"""
TINY = ["--mmoe_experts=1", "--mmoe_expert=4", "--mmoe_tower=3", "--model=mmoe"]


def parsed(text, *flags, runner="run_sok_mirrored"):
    Path("job.toml").write_text(text)
    return internals.parse(["--config=job.toml", *flags], runner)


@pytest.mark.parametrize(
    "runner", ["run_sok_mirrored", "run_sok_mpi", "run_sok_horovod", "run_tf", "run_ps"]
)
def test_a_file_means_what_its_flags_do(here, runner):
    assert parsed(JOB, runner=runner) == internals.parse(FLAGS.split(), runner)


def test_a_file_as_windows_saves_it(here):
    Path("windows.toml").write_bytes(b"\xef\xbb\xbf" + JOB.replace("\n", "\r\n").encode())
    assert internals.parse(["--config", "windows.toml"]) == parsed(JOB)


def test_flags_replace_its_values_and_what_they_exclude(here):
    flags = ["--where=day==4", "--steps=5", "--shuffle=false", "--learning_rate=0.001", "--no_eval"]
    config = parsed(JOB, *flags).flags()
    names = ["where", "steps", "epochs", "shuffle", "learning_rate", "target_metric", "model"]
    assert [config[name] for name in names] == [["day==4"], 5, None, False, 0.001, None, "dlrm"]
    assert parsed("bf16 = true", "--precision=fp32").system.precision == "fp32"
    assert parsed('precision = "fp32"', "--bf16").system.precision == "bf16"


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (
            "learning-rate = 1",
            "job.toml has the unknown key 'learning-rate'. The nearest is learning_rate.",
        ),
        ("[train]\nepochs = 2", "with no heading above them"),
        ("label = 'y'", "put it under [features]"),
        ("[features]\nlabel = 'y'\nepochs = 2", "epochs is a flag, so move it above"),
        ("[features]\ncategorial = 'y'", "`categorical` is nearest"),
        ("config = 'other.toml'", "unknown key 'config'"),
        ("epochs = 0", "in job.toml, epochs: must be a whole number above 0"),
        ("epochs = true", "is no switch"),
        ("shuffle = 'no'", "must be true or false"),
        ("optimizer = 'adamw'", "must be one of sgd"),
        ("output_dir = ['a', 'b']", "takes one value"),
        ("table_l2.user.city = 1", "needs quotes"),
        ("async = true\nasynchronous = true", "twice"),
        ("epochs = 2\nsteps = 3", "exclude each other"),
        ("model = dlrm", "not valid TOML"),
        ("checkpoint_dir = 's3://key:secret@bucket/x'", "credentials"),
    ],
)
def test_a_mistake_is_named(here, text, phrase):
    with pytest.raises(DenseDemoError, match=re.escape(phrase)):
        parsed(text)


def test_plan_takes_the_same_file_and_its_own_flags(here, cluster, capsys):
    Path("job.toml").write_text(
        "use_synthetic_data = true\ndense_units = 4\nworkers = 3\njson = true"
    )
    assert tool("plan", "--config=job.toml") == 0
    from_file = json.loads(capsys.readouterr().out)
    assert tool("plan", "--use_synthetic_data", "--dense_units=4", "--workers=3", "--json") == 0
    assert from_file == json.loads(capsys.readouterr().out) and from_file["workers"] == 3


def test_run_toml_repeats_a_run_from_anywhere(here, train, own_cache, monkeypatch, capsys):
    (here / "a,b [1]").mkdir()
    monkeypatch.chdir(here / "a,b [1]")
    feed.write(Path.cwd())
    data = [
        "--data_filename=fe*.parquet",
        "--features=feed.toml",
        "--batch_size=20",
        "--shuffle",
        "--seed=7",
    ]
    tables = [
        "--table_capacity=9",
        "--evict=lfu",
        "--table_dtype",
        "tags=bf16",
        "--optimizer=adagrad",
    ]
    train(*TINY, *data, *tables, "--checkpoint_dir=first")
    more = [
        "--table_capacity=none",
        "--loss_weights",
        "like=0.5",
        "--eval_where=day==2022-05-03",
        "--target_metric=auc/like=0.99",
    ]
    record = train(
        *TINY, *data, *more, "--init_from=first", "--save_steps=2", "--output_dir=out", "--bf16"
    )
    resolved = tomllib.loads(Path("out/run.toml").read_text())
    assert (resolved["optimizer"], resolved["global_batch_size"], resolved["beta1"]) == (
        "adagrad",
        20,
        0.9,
    )
    assert resolved["init_from"] == str(*Path("first").resolve().glob("step-*"))
    os.remove("feed.toml")
    monkeypatch.chdir(here)
    again = train("--config=a,b [1]/out/run.toml", "--output_dir=again")
    assert len(record["losses"]) == 3 and (again["losses"], again["metrics"]) == (
        record["losses"],
        record["metrics"],
    )
    assert tomllib.loads(Path("again/run.toml").read_text()) == resolved | {
        "output_dir": str(here / "again")
    }


def test_a_run_does_not_write_over_the_one_that_it_repeats(trained):
    trained("--output_dir=out", "--dense_units=2", "--steps=1")
    with pytest.raises(DenseDemoError, match="Give another --output_dir"):
        trained("--config=out/run.toml")


def test_a_run_toml_of_the_users_own_is_not_replaced(trained):
    Path("run.toml").write_text("steps = 1")
    with pytest.raises(DenseDemoError, match="is not replaced"):
        trained("--steps=1", "--output_dir=.", "--dense_units=2")
    assert Path("run.toml").read_text() == "steps = 1"


def test_help_opens_with_the_flags_that_most_runs_need(capsys):
    with pytest.raises(SystemExit):
        internals.parse(["--help"])
    _, _, _, first, *others = capsys.readouterr().out.split("\n\n")
    assert first.startswith("Flags that most runs need:\n  --config") and len(others) >= 8
    assert len(re.findall(r"^  --", first, re.M)) <= 14
    assert "(default: lazy_rmsprop;" in " ".join(first.split())
