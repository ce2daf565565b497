"""Running out of memory is explained wherever it happens, and costs no row."""

import json

import pytest

from tests.support.processes import python
from tests.support.tiers import case


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernels", ["native", case("cuda", release=True), case("portable", release=True)]
)
def test_the_error_says_what_did_not_fit_and_what_to_do(kernels):
    # Each new thread's arena would take 64 MB of the address space, and oneDNN's allocator waits for room.
    env = {"MALLOC_ARENA_MAX": "1", "TF_ENABLE_ONEDNN_OPTS": "0"}
    printed = python("-m", "tests.support.out_of_memory", kernels, **env).stdout
    lines = [line.partition("outcome:")[2] for line in printed.splitlines() if "outcome:" in line]
    outcomes = {name: value for line in lines for name, value in json.loads(line).items()}
    growth = "the training step" if kernels == "portable" else "the new rows of table 'growing'"
    wanted = {
        "table": "table 'large'",
        "state": "the lazy_adam state of table 'fixed'",
        "growth": growth,
    }
    for name, what in wanted.items():
        assert f"a worker has no memory left for {what}. Use " in outcomes[name], printed
    assert outcomes["unchanged"]
