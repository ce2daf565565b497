"""The library under each launcher. support/run_checks.py lists the modules that hold the checks."""

import functools
import re
import sys

import numpy as np
import pytest

from densedemo.kernels.rules import RULES
from tests.support.data import tool
from tests.support.fork_server import forked
from tests.support.processes import ROOT, launcher, run
from tests.support.tiers import case

pytestmark = pytest.mark.slow
KERNELS = ("native", "portable")
ON_ANY_WORKERS = [
    *("exchange-native", "datasets", "failures-portable", "fit", "batch_statistics", "auc"),
    *("losses_never_see_an_empty_batch", "accumulated_checkpoint", "penalties_of_each_worker"),
    *("under_trainer", "dropout"),
]
ON_PROCESSES = [
    *("drift", "refusals", "own_steps", "under_fit", "moving_statistics", "overlap"),
    *("own_losses_of_masked_outputs", "own_metrics", "own_metrics_of_own_steps"),
    *("plain_variables", "unequal_lengths"),
]
ALL_RULES = [
    f"features-{kernels}-{rule}-{'all' if rule == 'sgd' else 'few'}"
    for kernels in KERNELS
    for rule in RULES
]
# `make test` runs every check on two MPI processes. Under MirroredStrategy it runs those that meet code
# of that back end's own, or the shortcut of a lone worker.
DEFAULT = {
    ("run_sok_mpi", 2): [
        *("features-native-adam", "collectives"),
        *ON_ANY_WORKERS,
        *ON_PROCESSES,
        "as_one_worker-native-0-1",
    ],
    ("run_sok_mirrored", 2): [
        *("features-portable-lazy_adam", "exchange-native", "fit"),
        *("penalties_of_each_worker", "dropout"),
    ],
    ("run_sok_mirrored", 1): ["features-native-sgd-all"],
    ("run_sok_horovod", 2): ["unused_collectives", "unequal_lengths"],
}
REPEATED = [*ON_ANY_WORKERS, "exchange-portable"]
RELEASE = {
    ("run_sok_mirrored", 1): [*ALL_RULES, *REPEATED, "fit-portable"],
    ("run_sok_mirrored", 3): [
        *("features-native-sgd", "features-portable-lazy_adam"),
        *REPEATED,
        "as_one_worker-portable-6-12",
    ],
    ("run_sok_mpi", 3): [
        *("features-native-adam", "collectives", "overlap-portable", "overlap-native-clipped"),
        *REPEATED,
        *ON_PROCESSES,
        "as_one_worker-native-0-6",
        "as_one_worker-native-12-18",
    ],
    ("run_sok_horovod", 3): [
        *("features-native-sgd-all", "features-portable-lazy_adam-few"),
        *("collectives-portable", "clipping_adds_one_collective", "unused_collectives"),
        *REPEATED,
        *(check for check in ON_PROCESSES if "masked" not in check),
        "as_one_worker-portable-30-36",
    ],
}


def start(runner, workers, *arguments, **options):
    devices = {"DENSEDEMO_NUM_DEVICES": str(workers)} if runner == "run_sok_mirrored" else {}
    return run(
        [*launcher(runner, workers), sys.executable, *arguments], **options, **devices, **forked()
    )


@pytest.fixture(scope="module")
def checked(request, tmp_path_factory):
    """Runs all the selected checks of a cluster in one launch."""
    selected = [i.callspec.params for i in request.session.items if "checked" in i.fixturenames]

    @functools.cache
    def launch(runner, workers):
        folder = tmp_path_factory.mktemp(f"library_{runner}")
        checks = [p["check"] for p in selected if (p["runner"], p["workers"]) == (runner, workers)]
        script = ["-m", "tests.support.run_checks", folder, *checks]
        try:
            start(runner, workers, *script, timeout=600 + 60 * len(checks))
        except AssertionError as error:  # returned, so that the next check does not launch again
            return folder, checks, str(error)[-6000:] or "it failed without a word"
        return folder, checks, None

    return launch


@pytest.mark.parametrize(
    ("runner", "workers", "check"),
    [
        case(*cluster, check, release=check not in DEFAULT.get(cluster, ()))
        for cluster in DEFAULT | RELEASE
        for check in dict.fromkeys(DEFAULT.get(cluster, []) + RELEASE.get(cluster, []))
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
    script = ["-m", "tests.support.run_checks", here, "unequal_fit"]
    done = start("run_sok_mpi", 2, *script, check=False, timeout=120)
    assert done.returncode != 0
    assert "densedemo.same_length()" in done.stdout


@pytest.mark.release
def test_the_example_gives_one_answer_under_every_launcher(here):
    tool("gen-data")
    results = []
    for runner, workers in [("run_sok_mirrored", 1), *((r, 2) for r, n in RELEASE if n > 1)]:
        output = start(runner, workers, ROOT / "examples/own_model.py").stdout
        (auc,) = re.findall(rf"AUC (\S+) on {workers} workers", output)
        results.append([*map(float, re.findall(r"loss (\d\.\d+)", output)), float(auc)])
    assert len(results[0]) == 7
    assert results[0][-1] > 0.8
    np.testing.assert_allclose(results[1:], [results[0]] * 3, atol=2e-3)
