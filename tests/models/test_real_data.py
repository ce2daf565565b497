"""Learning on real logs, with the protocols of docs/models.md."""

import json

import pytest

from tests.support.data import tool
from tests.support.processes import RUNNERS, run_jobs, run_runner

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


STEPS = ["--global_batch_size=120", "--optimizer=adagrad", "--learning_rate=0.05"]
MODELS = {
    "densedemo": ["--data_filename=criteo.file", "--dense_units=32", "--num_dense_layers=2"],
    "dlrm": ["--data_filename=criteo.file", "--bottom_mlp=32,16", "--top_mlp=32,1"],
    "ncf": ["--data_filename=movielens.file"],
    "dlrm on lists": ["--data_filename=kuairand.file", "--combiner=mean", "--top_mlp=32,1"],
}


@pytest.fixture(scope="module")
def converted(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    columns = ["--label=is_click", "--categorical=user_id,video_id", "--multi_valued=tags,history"]
    for name, kind, source, *flags in [
        ("criteo", "criteo", "criteo_day0_10000.tsv"),
        ("movielens", "movielens", "movielens_small_ratings.csv"),
        ("kuairand", "table", "kuairand.parquet", *columns),
    ]:
        assert (
            tool("convert", kind, real_data / source, *flags, f"--output={folder / name}.file") == 0
        )
    return folder


@pytest.mark.parametrize("runner", RUNNERS[1:])
def test_the_cuda_kernels_reach_the_native_losses_and_checkpoints_pass_between_them(
    converted, runner
):
    """Each set trains six steps, and also the last three from the other's checkpoint."""
    jobs = {}
    for name, own in MODELS.items():
        for first, second in (("native", "cuda"), ("cuda", "native")):
            flags = [*STEPS, *own, f"--model={name.split()[0]}", "--steps=6"]
            saved = f"--checkpoint_dir={runner} {name} {first}"
            jobs[f"{name} {first} start"] = [
                *flags,
                f"--kernels={first}",
                saved,
                "--stop_at_iter=3",
            ]
            jobs[f"{name} {first} end"] = [*flags, f"--kernels={second}", saved, "--resume"]
        jobs[name] = [*flags, "--kernels=native"]
    records = run_jobs(runner, 2, converted, jobs)[0]
    for name in MODELS:
        for first, kernels in (("native", "cuda-emulated"), ("cuda", "native")):
            start, end = (records[f"{name} {first} {part}"] for part in ("start", "end"))
            assert (end["kernels"], end["first_step"]) == (kernels, 3)
            assert start["losses"] + end["losses"] == pytest.approx(
                records[name]["losses"], rel=1e-5
            )
            assert end["table_rows"] == records[name]["table_rows"]
