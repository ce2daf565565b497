"""The library under each launcher. The checks themselves are in support/library_checks.py."""

import re
import sys

import numpy as np
import pytest

from densedemo.embedding.rules import RULES
from tests.support.data import tool
from tests.support.processes import ROOT, launcher, once, run

KERNELS = ("native", "portable")
EVERYWHERE = [
    *(f"exchange-{k}" for k in KERNELS),
    "datasets-native",
    "failures-portable",
    "fit-native",
    "batch_statistics-native",
    "auc",
]
ALL_RULES = [f"features-{k}-{rule}" + "-all" * (rule == "sgd") for k in KERNELS for rule in RULES]
ORDER = [f"collectives-{kernels}" for kernels in KERNELS]
CLUSTERS = {
    ("run_sok_mirrored", 1): [*ALL_RULES, *EVERYWHERE, "fit-portable"],
    ("run_sok_mirrored", 3): ["features-native-sgd", "features-portable-lazy_adam", *EVERYWHERE],
    ("run_sok_mpi", 3): ["features-native-adam", ORDER[0], *EVERYWHERE],
    ("run_sok_horovod", 3): [*ALL_RULES, ORDER[1], *EVERYWHERE],
}


def start(runner, workers, *arguments, **options):
    devices = {"DENSEDEMO_NUM_DEVICES": str(workers)} if runner == "run_sok_mirrored" else {}
    return run([*launcher(runner, workers), sys.executable, *arguments], **options, **devices)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    def launch(runner, workers):
        folder = tmp_path_factory.mktemp(f"library_{runner}")
        script = ["-m", "tests.support.library_checks", folder, *CLUSTERS[runner, workers]]
        return folder, start(runner, workers, *script, check=False, timeout=550)

    return once(launch)


@pytest.mark.parametrize(
    ("runner", "workers", "check"),
    [(*key, check) for key, checks in CLUSTERS.items() for check in checks],
)
def test_on_every_process(launched, runner, workers, check):
    folder, done = launched(runner, workers)
    processes = 1 if runner == "run_sok_mirrored" else workers
    assert len(list(folder.glob(f"passed-?-{check}"))) == processes, done.stdout[-6000:]
    assert done.returncode == 0 or check != CLUSTERS[runner, workers][-1], done.stdout[-6000:]


def test_fit_on_unequal_lengths_ends_with_a_message(here):
    script = ["-m", "tests.support.library_checks", here, "unequal_fit"]
    done = start("run_sok_mpi", 2, *script, check=False, timeout=120)
    assert done.returncode != 0
    assert "densedemo.same_length()" in done.stdout


def test_the_example_gives_one_answer_under_every_launcher(here):
    tool("gen-data")
    results = []
    for runner, workers in [("run_sok_mirrored", 1), *((r, 2) for r, n in CLUSTERS if n > 1)]:
        output = start(runner, workers, ROOT / "docs/example.py").stdout
        (auc,) = re.findall(rf"AUC (\S+) on {workers} workers", output)
        results.append([*map(float, re.findall(r"loss (\d\.\d+)", output)), float(auc)])
    assert len(results[0]) == 7
    assert results[0][-1] > 0.8
    np.testing.assert_allclose(results[1:], [results[0]] * 3, atol=2e-3)
