"""What each process of a launch runs: `python -m tests.support.run_jobs FILE`. See jobs.py."""

import gc
import json
import pickle
import shutil
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

from densedemo.errors import SharedError
from densedemo.runtime.host import onednn
from tests.gpu.standin.hooks import mark
from tests.support import internals


def describe_graph(flags, runner):
    from tests.support import graphs

    graph = internals.traced_step(flags, runner)
    return {
        "host_only": graphs.host_only_ops(graph),
        "index_key_sources": graphs.sources_of_index_keys(graph),
        "collectives": graphs.collectives(graph),
        "critical_path": graphs.critical_path(graph),
        "collective_types": graphs.collective_types(graph),
        "row_devices": graphs.devices_of_row_ops(graph),
    }


def make_folder(job):
    if job.continues:
        shutil.copytree(str(job.continues), str(job))
    else:
        Path(str(job)).mkdir(parents=True)


@mock.patch.object(onednn, "has_bfloat16", lambda: True)  # So bf16 is tested on any CPU.
def main(jobs):
    gc.set_threshold(100_000)  # Tracing makes many objects that live on, and little garbage.
    wanted = jobs[0].cluster
    comm = internals.join(
        wanted.runner,
        wanted.workers,
        wanted.device,
        wanted.transport,
        wanted.table_device,
        verbose=False,
    )
    seconds = {"start": time.process_time()}
    for job in jobs:
        print("Job", job, flush=True)
        comm.on_first(partial(make_folder, job))
        mark(f"job {job}")
        action = job.program or partial(
            describe_graph if job.traces else internals.train, runner=wanted.runner
        )
        try:
            record = action([flag.format(out=job) for flag in job.flags])
        except SharedError as error:
            record = {"error": str(error)}
        Path(f"{job}/record_{comm.process_index}").write_text(json.dumps(record))
        seconds[job.name] = time.process_time() - sum(seconds.values())
    by_process = comm.gather(lambda: seconds)
    if comm.is_first:
        lines = [f"{sum(each[name] for each in by_process):.1f} {name}\n" for name in seconds]
        with open(f"{wanted}.seconds", "a") as file:
            file.writelines(lines)


if __name__ == "__main__":
    main(pickle.loads(Path(sys.argv[1]).read_bytes()))
