"""Memory stays flat while the count of distinct keys changes with every step."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support import data
from tests.support.processes import run_runner


@pytest.mark.release
@pytest.mark.parametrize(
    ("runner", "kernels"),
    [
        ("run_tf", "auto"),
        ("run_sok_mirrored", "portable"),
        ("run_sok_mpi", "native"),
        ("run_sok_horovod", "native"),
    ],
)
def test_memory_is_flat_over_5000_steps(here, runner, kernels):
    random, batch = np.random.default_rng(0), 64
    limits = np.repeat(random.integers(1, 3000, 5000), batch)[:, None, None]  # one for each step
    keys = random.integers(0, limits, (5000 * batch, 8, 2))
    data.write("data.file", keys, keys[:, 0, 0] % 2, 3000)
    flags = [f"--global_batch_size={batch}", "--dense_units=8", "--num_dense_layers=1"]
    flags += [] if runner == "run_tf" else ["--max_vocabulary_size_per_gpu=3000"]
    run_runner(
        runner,
        2,
        *flags,
        f"--kernels={kernels}",
        "--log_every=500",
        "--output_dir=out",
        timeout=550,
    )
    lines = map(json.loads, Path("out/metrics.jsonl").read_text().splitlines())
    memory = {line["step"]: line["rss_mb"] for line in lines}
    print(runner, memory)
    # The data file alone adds 10 MB as it is read.
    assert memory[5000] - memory[500] < 25, memory
