"""Learning on real logs, with the protocols of docs/models.md."""

import json

import pytest

from tests.support.data import tool
from tests.support.processes import run_runner

CRITEO = ["--eval_fraction=0.2", "--global_batch_size=256", "--epochs=2"]
MOVIELENS = ["--model=ncf", "--global_batch_size=1024", "--learning_rate=0.002", "--epochs=8"]


def metrics(here, runner, workers, *flags):
    run_runner(runner, workers, "--optimizer=adam", "--output_dir=.", *flags, timeout=500)
    return json.loads((here / "run.json").read_text())["metrics"]


@pytest.mark.parametrize(("model", "lowest"), [("densedemo", 0.65), ("dlrm", 0.68)])
def test_criteo(here, real_data, model, lowest):
    assert tool("convert", "criteo", real_data / "criteo_day0_10000.tsv", "--output=data.file") == 0
    assert metrics(here, "run_sok_mpi", 2, *CRITEO, f"--model={model}")["auc"] > lowest


def test_movielens(here, real_data):
    assert (
        tool(
            "convert", "movielens", real_data / "movielens_small_ratings.csv", "--output=data.file"
        )
        == 0
    )
    assert metrics(here, "run_sok_mirrored", 2, *MOVIELENS)["hr_at_10"] > 0.70
