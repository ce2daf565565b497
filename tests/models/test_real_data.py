"""Learning on real logs, with the protocols of docs/models.md."""

import json

import pyarrow.parquet as pq
import pytest

from tests.support.data import tool
from tests.support.fork_server import forked
from tests.support.jobs import MIRRORED, Launches, jobs_of
from tests.support.processes import run_runner
from tests.support.tiers import case

CRITEO = ["--eval_fraction=0.2", "--global_batch_size=256", "--epochs=2"]
MOVIELENS = ["--model=ncf", "--global_batch_size=1024", "--learning_rate=0.002", "--epochs=8"]
pytestmark = pytest.mark.slow


def metrics(here, runner, workers, *flags):
    run_runner(
        runner, workers, "--optimizer=adam", "--output_dir=.", *flags, timeout=500, **forked()
    )
    return json.loads((here / "run.json").read_text())["metrics"]


@pytest.fixture
def criteo(here, real_data):
    assert tool("convert", "criteo", real_data / "criteo_day0_10000.tsv", "--output=data.file") == 0


def test_criteo(criteo, train):
    assert train(*CRITEO, "--optimizer=adam", "--model=dlrm")["metrics"]["auc"] > 0.68


@pytest.mark.release
@pytest.mark.parametrize(("model", "lowest"), [("densedemo", 0.65), ("dlrm", 0.68)])
def test_criteo_on_two_workers(criteo, here, model, lowest):
    assert metrics(here, "run_sok_mpi", 2, *CRITEO, f"--model={model}")["auc"] > lowest


@pytest.mark.release
def test_movielens(here, real_data):
    assert (
        tool(
            "convert", "movielens", real_data / "movielens_small_ratings.csv", "--output=data.file"
        )
        == 0
    )
    assert metrics(here, "run_sok_mirrored", 2, *MOVIELENS)["hr_at_10"] > 0.70


STEPS = ["--global_batch_size=120", "--optimizer=adagrad", "--learning_rate=0.05"]
# Those that tests/gpu does not run.
MODELS = {
    "ncf": ["--data_filename=movielens.file"],
    "dlrm on lists": ["--data_filename=kuairand.file", "--combiner=mean", "--top_mlp=32,1"],
}


@pytest.fixture(scope="module")
def converted(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    columns = ["--label=is_click", "--categorical=user_id,video_id", "--multi_valued=tags,history"]
    pq.write_table(pq.read_table(real_data / "kuairand.parquet")[:2000], folder / "start.parquet")
    for name, kind, source, *flags in [
        ("movielens", "movielens", real_data / "movielens_small_ratings.csv"),
        ("kuairand", "table", folder / "start.parquet", *columns),
    ]:
        assert tool("convert", kind, source, *flags, f"--output={folder / name}.file") == 0
    return folder


def assert_continues(expected, start, end, kernels):
    assert (end["kernels"], end["first_step"]) == (kernels, 3)
    assert start["losses"] + end["losses"] == pytest.approx(expected["losses"], rel=1e-5)
    assert end["table_rows"] == expected["table_rows"]


def test_the_cuda_kernels_reach_the_native_losses_and_checkpoints_pass_between_them(
    converted, train, monkeypatch
):
    monkeypatch.chdir(converted)
    flags = [*STEPS, *MODELS["dlrm on lists"], "--model=dlrm", "--steps=6", "--run_eagerly"]
    expected = train(*flags, "--kernels=native")
    for first, second, kernels in (
        ("native", "cuda", "cuda-emulated"),
        ("cuda", "native", "native"),
    ):
        saving = [*flags, f"--checkpoint_dir=from_{first}", "--resume"]
        start = train(*saving, f"--kernels={first}", "--stop_at_iter=3")
        assert_continues(expected, start, train(*saving, f"--kernels={second}"), kernels)


def jobs_for(cluster, name):
    """Six steps on the native kernels, and the last three on each set from the other's checkpoint."""
    flags = [*STEPS, *MODELS[name], f"--model={name.split()[0]}", "--steps=6"]
    jobs = [cluster.job(name, *flags, "--kernels=native")]
    flags += ["--checkpoint_dir={out}/ckpt", "--resume"]
    for first, second in (("native", "cuda"), ("cuda", "native")):
        start = cluster.job(f"{name}, {first}", *flags, f"--kernels={first}", "--stop_at_iter=3")
        jobs.append(
            cluster.job(f"{start.name}, {second}", *flags, f"--kernels={second}", continues=start)
        )
    return jobs


@pytest.fixture(scope="module")
def on_real_data(request, converted):
    return Launches(converted, jobs_of(request.session.items, "on_real_data"))


@pytest.mark.parametrize(
    ("straight", "to_cuda", "to_native"),
    [case(*jobs_for(MIRRORED, name), release=True, id=name) for name in MODELS],
)
def test_the_same_on_two_workers(on_real_data, straight, to_cuda, to_native):
    for job, kernels in ((to_cuda, "cuda-emulated"), (to_native, "native")):
        start, end = on_real_data.record(job.continues), on_real_data.record(job)
        assert_continues(on_real_data.record(straight), start, end, kernels)
