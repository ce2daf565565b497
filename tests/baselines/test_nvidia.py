"""`--engine nvidia` on the Python layer of the real SOK, which is then a reference for our engine."""

import hashlib
import io
import os
import re
import tarfile
import urllib.parse
import urllib.request

import numpy as np
import pytest

from tests.support import checkpoints, inputs, sok_dumps
from tests.support.fork_server import forked
from tests.support.jobs import Cluster, Launches, jobs_of
from tests.support.processes import (
    PYTHONPATH,
    assert_one_clear_error,
    python,
    require,
    run_runner,
)

ARCHIVE = "merlin-sok-2.1.0.tar.gz"
SHA256 = "bd744499effd3bd4e17c95a7bc7eb30cdb89b92eec10313e8f428565a6a02b61"
pytestmark = pytest.mark.slow
CLUSTER = Cluster("run_sok_horovod", 2)
EVALUATION = "--eval_filename=fixed_eval.file"
DLRM = ["--model=dlrm", "--bottom_mlp=4", "--top_mlp=5,1", "--global_batch_size=12"]
CASES = {
    "sgd": [*inputs.flags_for("fixed", "sgd", 0.3), EVALUATION],
    "adam": [*inputs.flags_for("fixed", "adam", 0.01), EVALUATION],
    "dlrm": [*DLRM, "--data_filename=lists.file", "--optimizer=adagrad", "--learning_rate=0.1"],
}


def pips_index():
    if index := os.environ.get("PIP_INDEX_URL"):
        return index
    configured = python("-m", "pip", "config", "get", "global.index-url", check=False)
    if configured.returncode == 0:
        return configured.stdout.strip()
    usage = python("-m", "pip", "download", "--help").stdout
    return re.search(r"--index-url.*?\(default\s+(\S+?)\)", usage, re.DOTALL)[1]


def fetch_source():
    """Straight from pip's index, because pip itself would start the CUDA build."""
    page = f"{pips_index().rstrip('/')}/merlin-sok/"
    try:
        with urllib.request.urlopen(page, timeout=60) as response:
            link = re.search(rf'href="([^"]*{ARCHIVE})', response.read().decode())[1]
        with urllib.request.urlopen(urllib.parse.urljoin(page, link), timeout=120) as response:
            content = response.read()
    except OSError as error:
        require(False, f"the source of merlin-sok ({error})")
    assert hashlib.sha256(content).hexdigest() == SHA256
    return content


@pytest.fixture(scope="module")
def sok_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sok")
    with tarfile.open(fileobj=io.BytesIO(fetch_source())) as archive:
        own = [m for m in archive if m.name.split("/")[1:2] == ["sparse_operation_kit"]]
        archive.extractall(folder, own, filter="data")
    (start,) = folder.glob("*/sparse_operation_kit/__init__.py")
    before, unloaded, after = start.read_text().partition("raw_ops = None")
    assert unloaded
    start.write_text(f"{before}from tests.support import sok_ops as raw_ops{after}")
    return f"{PYTHONPATH}:{start.parents[1]}"


@pytest.fixture(scope="module")
def with_sok(request, tmp_path_factory, sok_path):
    inputs.write_all(folder := tmp_path_factory.mktemp("nvidia"))
    return Launches(folder, jobs_of(request.session.items, "with_sok"), {"PYTHONPATH": sok_path})


def job_of(name, engine):
    flags = [*CASES[name], f"--engine={engine}", "--checkpoint_dir={out}/ckpt"]
    return CLUSTER.job(f"{name}-{engine}", *flags)


def nvidia_job(name, *flags):
    return CLUSTER.job(name, *inputs.SHAPE, "--engine=nvidia", *flags)


@pytest.mark.parametrize(
    "job", [nvidia_job("bad_key", "--data_filename=bad_key.file", "--vocabulary_size=40")]
)
def test_the_adapter_checks_keys(with_sok, job):
    assert "is outside table 'embedding'" in with_sok.record(job)["error"]


@pytest.mark.parametrize("job", [job_of("adam", "nvidia")])
def test_the_adapter_matches_the_reference(with_sok, job):
    _, losses = inputs.dataset("fixed").train_reference("adam", 0.01)
    record = with_sok.record(job)
    assert record["engine"] == "nvidia"
    np.testing.assert_allclose(record["losses"], losses, rtol=2e-5)


@pytest.mark.release
@pytest.mark.parametrize(
    ("nvidia_run", "own_run"), [(job_of(n, "nvidia"), job_of(n, "densedemo")) for n in CASES]
)
def test_both_engines_give_the_same_weights_and_state(with_sok, nvidia_run, own_run):
    theirs, ours = with_sok.record(nvidia_run), with_sok.record(own_run)
    assert (theirs["engine"], ours["engine"]) == ("nvidia", "sharded")
    np.testing.assert_allclose(ours["losses"], theirs["losses"], rtol=1e-5)
    assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=1e-4)
    checkpoints.assert_close(
        *(checkpoints.newest(with_sok.output(job) / "ckpt") for job in (own_run, nvidia_run))
    )


@pytest.mark.parametrize("job", [CLUSTER.job("dumps", program=sok_dumps.check_all)])
def test_dumps_go_both_ways_with_their_state(with_sok, job):
    assert with_sok.records(job) == [{"checked": list(sok_dumps.RULES)}] * 2


CAPPED = ["--data_filename=fixed.file", "--max_vocabulary_size_per_gpu=20"]


@pytest.mark.release
@pytest.mark.parametrize("job", [nvidia_job("profile", *CAPPED, "--profile")])
def test_the_adapter_takes_a_cap_as_its_size_and_is_profiled(with_sok, job):
    record = with_sok.record(job)
    assert record["table_rows"] == {"embedding": [20, 20]}
    assert min(record["phases_ms"]["lookup"]) > 0


def test_without_sok_or_on_another_runner_the_message_says_what_to_do(here):
    done = run_runner("run_sok_horovod", 2, "--engine=nvidia", check=False, **forked())
    assert_one_clear_error(done, "sparse_operation_kit", "TensorFlow 2.16", "leave the flag out")
    done = python("-m", "densedemo.run_sok_mpi", "--engine=nvidia", check=False, **forked())
    assert_one_clear_error(done, "Horovod alone", "run_sok_horovod")
    done = python(
        "-m", "densedemo.run_sok_horovod", "--engine=nvidia", "--tf", check=False, **forked()
    )
    assert_one_clear_error(done, "--tf", "Give one of them")
