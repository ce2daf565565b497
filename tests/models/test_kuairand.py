"""Learning on KuaiRand, with the protocol of docs/models.md; and the examples that use it.

Each example runs in this process on a part of the log. The release tier repeats it as a user would.
"""

import re
import runpy
import subprocess
import sys

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import densedemo
from densedemo.embedding.context import current
from tests.support import checkpoints, internals
from tests.support.data import tool
from tests.support.pods import train_on_servers
from tests.support.processes import ROOT, launcher, run
from tests.support.tiers import case

pytestmark = pytest.mark.slow
FEATURES = ROOT / "examples/kuairand.toml"
HERE, AS_A_USER = "in this process", "as a user would"


@pytest.mark.parametrize(
    ("model", "lowest"),
    [
        ("mmoe", {"is_click": 0.725, "long_view": 0.725, "is_like": 0.76}),
        case("din", {"is_click": 0.725}, release=True),
    ],
)
def test_one_convert_for_each_part_and_one_runner_command(here, real_data, train, model, lowest):
    for part, where in (("train", "date<=20220504"), ("test", "date>20220504")):
        flags = ["--features", FEATURES, "--where", where, "--output", part]
        assert tool("convert", "table", real_data / "kuairand.parquet", *flags) == 0
    flags = [
        "--data_filename=train",
        "--eval_filename=test",
        "--global_batch_size=512",
        "--shuffle",
    ]
    metrics = train(f"--model={model}", *flags, "--optimizer=adam")["metrics"]
    for label, auc in lowest.items():
        assert metrics[f"auc/{label}"] >= auc


@pytest.fixture
def example(here, cluster, monkeypatch, capsys):
    """Runs an example, with so many workers if `AS_A_USER`, and returns what it has printed."""
    import keras

    def command_in_this_process(command, **_):
        _, _, module, *flags = command
        if module == "densedemo":
            assert tool(*flags) == 0
        else:
            internals.train([flag for flag in flags if not flag.startswith("--num_devices")])

    def run_example(name, how, *arguments, workers=1):
        path = ROOT / f"examples/{name}.py"
        if how == AS_A_USER:
            start = launcher("run_sok_mpi", workers) if workers > 1 else []
            return run([*start, sys.executable, path, *arguments], timeout=1100).stdout
        keras.config.set_dtype_policy("float32")
        internals.use_engine("native")
        with monkeypatch.context() as patch:
            patch.setattr(densedemo, "init", lambda **_: current())
            patch.setattr(subprocess, "run", command_in_this_process)
            patch.setattr(sys, "argv", [str(path), *map(str, arguments)])
            runpy.run_path(str(path))
        return capsys.readouterr().out

    return run_example


def figures_of(example, name, how, real_data):
    """Runs an example on `log.parquet`: the whole log on two workers, or an eighth of its users here."""
    assert len((ROOT / f"examples/{name}.py").read_text().splitlines()) < 60
    log = pq.read_table(real_data / "kuairand.parquet")
    kept = log["user_id"].to_numpy() % (8 if how == HERE else 1) == 0
    pq.write_table(log.filter(kept), "log.parquet")
    printed = example(name, how, "log.parquet", "out", workers=2)
    return {name: float(x) for name, x in re.findall(r"^(.+?):? (0\.\d+)$", printed, re.MULTILINE)}


@pytest.mark.parametrize(("how", "lowest"), [(HERE, 0.62), case(AS_A_USER, 0.72, release=True)])
def test_din_with_three_tasks_from_parquet_to_a_served_model(example, real_data, how, lowest):
    figures = figures_of(example, "din_three_tasks", how, real_data)
    assert min(figures[f"auc/{label}"] for label in ("is_click", "long_view", "is_like")) > lowest
    assert 0.05 < figures["The chance of a click"] < 0.95


@pytest.mark.parametrize("how", [HERE, case(AS_A_USER, release=True)])
def test_two_towers_retrieve_and_give_every_videos_vector(example, real_data, how):
    recall = figures_of(example, "two_towers", how, real_data)["recall_at_100"]
    videos = set(pq.read_table("log.parquet")["video_id"].to_pylist())
    assert recall > 5 * 100 / len(videos)
    flags = ["--item_vectors", "--data_filename=log.parquet", "--output=v.parquet"]
    assert tool("predict", "out", *flags) == 0
    assert sorted(map(int, pq.read_table("v.parquet")["video_id"].to_pylist())) == sorted(videos)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("how", "days", "lowest"), [(HERE, 3, 0.55), case(AS_A_USER, 14, 0.68, release=True)]
)
def test_a_day_at_a_time_within_a_capacity(example, here, real_data, how, days, lowest):
    log = pq.read_table(real_data / "kuairand.parquet")
    last = sorted(set(log["date"].to_pylist()))[days - 1]
    pq.write_table(log.filter(pc.field("date") <= last), "log.parquet")
    flags = ["--table_capacity=3000", "--admit_after=2", "--cut_every=1"]
    printed = example("daily", how, "log.parquet", "out", *flags)
    *daily, overall = map(float, re.findall(r"AUC (\S+)", printed))
    assert len(daily) == days - 1 and overall > lowest
    saved = checkpoints.contents(checkpoints.newest(here / f"out/checkpoints/{last}"))
    assert max(len(array) for name, array in saved.items() if name.endswith("/keys")) == 3000


@pytest.mark.release
def test_asynchronous_training_is_as_good_as_synchronous(here, real_data):
    flags = [
        "--model=mmoe",
        "--features",
        FEATURES,
        "--data_filename",
        real_data / "kuairand.parquet",
    ]
    flags += [
        "--where=date<=20220504",
        "--eval_where=date>20220504",
        "--global_batch_size=512",
        "--shuffle",
    ]
    sync, stale = (train_on_servers(2, 3, *flags, *more) for more in ([], ["--async"]))
    print(sync["metrics"], stale["metrics"], stale["servers"])
    assert stale["servers"]["staleness"]["mean"] > 1
    assert stale["metrics"]["auc/is_click"] > sync["metrics"]["auc/is_click"] - 0.005 > 0.72
