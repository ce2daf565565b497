"""The library under each launcher. The checks themselves are in support/library_checks.py."""

import functools
import re
import sys

import numpy as np
import pytest

from densedemo.kernels.rules import RULES
from tests.support.data import tool
from tests.support.processes import ROOT, launcher, run
from tests.support.tiers import case

pytestmark = pytest.mark.slow
KERNELS = ("native", "portable")
OWN_TERMS = ["own_terms-under_trainer", "own_terms-dropout"]
EVERYWHERE = [
    *(f"exchange-{k}" for k in KERNELS),
    "datasets-native",
    "failures-portable",
    "fit-native",
    "batch_statistics-native",
    "auc",
    "losses_never_see_an_empty_batch-native",
    "accumulated_checkpoint-native",
    "penalties_of_each_worker-native",
    *OWN_TERMS,
]
OF_PROCESSES = [f"of_processes-{name}" for name in ("drift", "refusals", "own_steps")]
OF_PROCESSES += ["own_terms-under_fit"]
OF_PROCESSES += [
    "moving_statistics-native",
    "overlap-native",
    "own_losses_of_masked_outputs-native",
]
MORE_OVERLAP = ["overlap-portable", "overlap-native-clipped"]
AS_ONE = [
    f"as_one_worker-{kernels}-{i}-{i + 6}"
    for i, kernels in zip(range(0, 36, 6), KERNELS * 3, strict=True)
]
ALL_RULES = [f"features-{k}-{rule}" + "-all" * (rule == "sgd") for k in KERNELS for rule in RULES]
ORDER = [f"collectives-{kernels}" for kernels in KERNELS]
CLUSTERS = {
    ("run_sok_mirrored", 1): [*ALL_RULES, *EVERYWHERE, "fit-portable"],
    ("run_sok_mirrored", 3): [
        "features-native-sgd",
        "features-portable-lazy_adam",
        *EVERYWHERE,
        AS_ONE[1],
    ],
    ("run_sok_mpi", 3): [
        "features-native-adam",
        ORDER[0],
        *EVERYWHERE,
        *OF_PROCESSES,
        *MORE_OVERLAP,
        *AS_ONE[:4],
    ],
    ("run_sok_horovod", 3): [
        *ALL_RULES,
        ORDER[1],
        "clipping_adds_one_collective-native",
        *EVERYWHERE,
        *OF_PROCESSES,
        *AS_ONE[4:],
    ],
}
USUAL = {
    ("run_sok_mirrored", 1): ["features-native-sgd-all", "features-portable-adagrad"],
    ("run_sok_mirrored", 3): [
        "features-portable-lazy_adam",
        "exchange-native",
        "fit-native",
        "batch_statistics-native",
        "accumulated_checkpoint-native",
        "penalties_of_each_worker-native",
        *OWN_TERMS,
    ],
    ("run_sok_mpi", 3): [
        "features-native-adam",
        ORDER[0],
        "datasets-native",
        "failures-portable",
        "fit-native",
        "auc",
        "losses_never_see_an_empty_batch-native",
        *OF_PROCESSES,
        *OWN_TERMS,
        AS_ONE[0],
    ],
}


def start(runner, workers, *arguments, **options):
    devices = {"DENSEDEMO_NUM_DEVICES": str(workers)} if runner == "run_sok_mirrored" else {}
    return run([*launcher(runner, workers), sys.executable, *arguments], **options, **devices)


@pytest.fixture(scope="module")
def checked(request, tmp_path_factory):
    """Runs all the selected checks of a cluster in one launch."""
    selected = [i.callspec.params for i in request.session.items if "checked" in i.fixturenames]

    @functools.cache
    def launch(runner, workers):
        folder = tmp_path_factory.mktemp(f"library_{runner}")
        checks = [p["check"] for p in selected if (p["runner"], p["workers"]) == (runner, workers)]
        script = ["-m", "tests.support.library_checks", folder, *checks]
        try:
            start(runner, workers, *script, timeout=600 + 60 * len(checks))
        except AssertionError as error:  # returned, so that the next check does not launch again
            return folder, checks, str(error)[-6000:] or "it failed without a word"
        return folder, checks, None

    return launch


@pytest.mark.parametrize(
    ("runner", "workers", "check"),
    [
        case(*key, check, release=check not in USUAL.get(key, ()))
        for key, checks in CLUSTERS.items()
        for check in checks
    ],
)
@pytest.mark.xdist_group("library")
@pytest.mark.timeout(2700)
def test_on_every_process(checked, runner, workers, check):
    folder, checks, failure = checked(runner, workers)
    processes = 1 if runner == "run_sok_mirrored" else workers
    assert len(list(folder.glob(f"passed-?-{check}"))) == processes, failure
    assert not failure or check != checks[-1], failure


def test_fit_on_unequal_lengths_ends_with_a_message(here):
    script = ["-m", "tests.support.library_checks", here, "unequal_fit"]
    done = start("run_sok_mpi", 2, *script, check=False, timeout=120)
    assert done.returncode != 0
    assert "densedemo.same_length()" in done.stdout


@pytest.mark.release
def test_the_example_gives_one_answer_under_every_launcher(here):
    tool("gen-data")
    results = []
    for runner, workers in [("run_sok_mirrored", 1), *((r, 2) for r, n in CLUSTERS if n > 1)]:
        output = start(runner, workers, ROOT / "examples/own_model.py").stdout
        (auc,) = re.findall(rf"AUC (\S+) on {workers} workers", output)
        results.append([*map(float, re.findall(r"loss (\d\.\d+)", output)), float(auc)])
    assert len(results[0]) == 7
    assert results[0][-1] > 0.8
    np.testing.assert_allclose(results[1:], [results[0]] * 3, atol=2e-3)
