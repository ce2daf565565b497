"""Runs many sets of flags in one launch: `python -m tests.support.runner_jobs RUNNER WORKERS FOLDER`.

FOLDER/jobs.json maps names to flags. Each process writes what it saw to FOLDER/outcomes_<i>.json.
"""

import json
import os
import sys
from pathlib import Path

from densedemo.errors import SharedError
from densedemo.runtime import startup
from densedemo.training.config import RUNNERS, parse


def describe_graph(config, cluster):
    from densedemo.training.loop import Run
    from tests.support import graphs

    run = Run(config, cluster)
    graph = run.trainer.traced_step(*next(run.reader.train()))
    return {
        "host_only": graphs.host_only_ops(graph),
        "index_key_sources": graphs.sources_of_index_keys(graph),
        "collectives": graphs.collectives(graph),
        "collective_types": graphs.collective_types(graph),
        "row_devices": graphs.devices_of_row_ops(graph),
    }


def main(runner, workers, folder):
    devices = workers if runner.backend == "mirrored" else None
    # Launches of two workers check TensorFlow's own collectives, and the others MPI's.
    transport = "tensorflow" if runner.baseline or workers == 2 else "auto"
    tuning = startup.Tuning(
        transport=transport, table_device=os.environ.get("TABLE_DEVICE", "auto")
    )
    device = os.environ.get("DENSEDEMO_TEST_DEVICE", "cpu")
    cluster = startup.join(runner.backend, device, devices, False, tuning)
    from densedemo.training.loop import train

    outcomes = {}
    for name, flags in json.loads((folder / "jobs.json").read_text()).items():
        action = describe_graph if name.startswith("graph") else train
        try:
            outcomes[name] = action(parse(runner, flags), cluster)
        except SharedError as error:
            outcomes[name] = {"error": str(error)}
    (folder / f"outcomes_{cluster.process_index}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(RUNNERS[sys.argv[1]], int(sys.argv[2]), Path(sys.argv[3]))
