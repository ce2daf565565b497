import os
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from tests.gpu.standin import build
from tests.support import internals
from tests.support.data import tool


@pytest.fixture(scope="session", autouse=True)
def standin_is_available():
    if reason := build.why_unavailable():
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def data_files(request):
    """Adds the files that clusters.py names to the folder of the launches."""
    if "launched" not in request.fixturenames:
        return
    folder = request.getfixturevalue("launched").folder
    with FileLock(folder / "criteo.lock"), chdir(folder):
        if not Path("tutorial.file").exists():
            convert = ["convert", "criteo", criteo_rows()]
            assert tool(*convert, "--output=criteo.file") == 0
            assert tool(*convert, "--output=criteo_buckets.file", "--buckets_per_slot=50") == 0
            for longest in (3, 6):
                history = ["--table_sizes=50,40,16", f"--history_length={longest}"]
                size = ["--global_batch_size=64", "--iter_num=7"]
                assert tool("gen-data", f"--filename=history_{longest}.file", *history, *size) == 0
            shape = ["--global_batch_size=32", "--iter_num=6", "--vocabulary_size=500"]
            assert tool("gen-data", "--filename=tutorial.file", *shape) == 0


def criteo_rows():
    """The real rows. Without them, made-up ones in their format keep the GPU's path under test."""
    if real_data := os.environ.get("DENSEDEMO_REAL_DATA"):
        return Path(real_data, "criteo_day0_10000.tsv")
    random, path = np.random.default_rng(0), Path("made_up_criteo.tsv")
    with path.open("w") as file:
        for _ in range(10_000):
            ids = [f"{number % 2**32:08x}" for number in random.zipf(1.2, 26)]
            print(random.integers(2), *random.integers(0, 99, 13), *ids, sep="\t", file=file)
    return path


@pytest.fixture(scope="session")
def cpu_records():
    return {}


@pytest.fixture
def on_cpu(launched, cluster, cpu_records, tmp_path):
    """Returns the record that a job's flags give in this process, on one worker on the CPU.

    `resuming` names a job on GPUs whose folder it starts from.
    """

    def run(job, *more_flags, resuming=None):
        flags = [*(flag for flag in job.flags if not flag.startswith("--kernels")), *more_flags]
        key = job.program, tuple(flags), resuming
        if resuming:
            shutil.copytree(launched.output(resuming), tmp_path, dirs_exist_ok=True)
        if key not in cpu_records:
            with chdir(launched.folder):
                action = job.program or internals.train
                cpu_records[key] = action([flag.format(out=tmp_path) for flag in flags])
        return cpu_records[key]

    return run
