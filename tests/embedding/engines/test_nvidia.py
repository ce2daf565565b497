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

from tests.support import checkpoints, data, reference
from tests.support.processes import (
    ROOT,
    assert_one_clear_error,
    python,
    require,
    run_jobs,
    run_runner,
)

ARCHIVE = "merlin-sok-2.1.0.tar.gz"
SHA256 = "bd744499effd3bd4e17c95a7bc7eb30cdb89b92eec10313e8f428565a6a02b61"
DEMO = [
    "--global_batch_size=12",
    "--dense_units=8",
    "--num_dense_layers=2",
    "--embedding_vec_size=3",
]
DEMO += ["--data_filename=demo.file", "--initial_weights=first.npz", "--eval_filename=demo.file"]
DLRM = [
    "--model=dlrm",
    "--bottom_mlp=4",
    "--top_mlp=5,1",
    "--data_filename=lists.file",
    "--global_batch_size=12",
]
CASES = {
    "sgd": [*DEMO, "--optimizer=sgd", "--learning_rate=0.3"],
    "adam": [*DEMO, "--optimizer=adam", "--learning_rate=0.01"],
    "dlrm": [*DLRM, "--optimizer=adagrad", "--learning_rate=0.1"],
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
    return f"{ROOT}:{start.parents[1]}"


@pytest.fixture(scope="module")
def launched(tmp_path_factory, sok_path):
    folder, random = tmp_path_factory.mktemp("nvidia"), np.random.default_rng(0)
    keys, labels = random.integers(0, 40, (48, 3, 2)), random.integers(0, 2, 48)
    data.write(folder / "demo.file", keys, labels, 40)
    data.write(folder / "bad.file", keys + 30, labels)
    data.write_table_and_ratings(folder)
    weights = reference.random_weights(random, np.arange(40), 6, 3, 8, 2)
    np.savez(folder / "first.npz", **weights)
    jobs = {
        "bad": [
            "--engine=nvidia",
            "--data_filename=bad.file",
            "--global_batch_size=12",
            "--vocabulary_size=40",
        ]
    }
    for name, flags in CASES.items():
        for engine in ("nvidia", "densedemo"):
            jobs[f"{name}_{engine}"] = [
                *flags,
                f"--engine={engine}",
                f"--checkpoint_dir={name}_{engine}",
            ]
    jobs["profile"] = [
        *DEMO[:5],
        "--engine=nvidia",
        "--profile",
        "--max_vocabulary_size_per_gpu=20",
    ]
    outcomes = run_jobs("run_sok_horovod", 3, folder, jobs, PYTHONPATH=sok_path)
    return (
        folder,
        outcomes[0],
        weights,
        list(zip(np.split(keys, 4), np.split(labels, 4), strict=True)),
    )


@pytest.mark.parametrize("name", CASES)
def test_both_engines_give_the_same_weights_and_state(launched, name):
    folder, outcomes, _, _ = launched
    theirs, ours = outcomes[f"{name}_nvidia"], outcomes[f"{name}_densedemo"]
    assert (theirs["engine"], ours["engine"]) == ("nvidia", "sharded")
    np.testing.assert_allclose(ours["losses"], theirs["losses"], rtol=1e-5)
    assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=1e-4)
    checkpoints.assert_close(
        *(checkpoints.newest(folder / f"{name}_{e}") for e in ("densedemo", "nvidia"))
    )


def test_the_adapter_matches_the_reference_and_checks_keys(launched):
    _, outcomes, weights, batches = launched
    losses = reference.DemoModel(weights).train(batches, "adam", lambda *_: 0.01)
    np.testing.assert_allclose(outcomes["adam_nvidia"]["losses"], losses, rtol=2e-5)
    assert "is outside table 'embedding'" in outcomes["bad"]["error"]
    assert outcomes["profile"]["table_rows"] == {"embedding": [20, 20, 20]}
    assert min(outcomes["profile"]["phases_ms"]["lookup"]) > 0


def test_without_sok_or_on_another_runner_the_message_says_what_to_do(here):
    done = run_runner("run_sok_horovod", 2, "--engine=nvidia", check=False)
    assert_one_clear_error(done, "sparse_operation_kit", "TensorFlow 2.16", "leave the flag out")
    done = python("-m", "densedemo.run_sok_mpi", "--engine=nvidia", check=False)
    assert_one_clear_error(done, "Horovod alone", "run_sok_horovod")
