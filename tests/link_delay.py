"""What a slow link costs a step, with and without overlap: `python -m tests.link_delay`, as root.

Two hosts are network namespaces, and their link goes through Debian's wirefilter with and without a delay.
Further flags go to the runner.
"""

import argparse
import itertools
import json
import statistics
import tempfile
from pathlib import Path

from tests.support.hosts import Hosts
from tests.support.processes import project_launcher, run, runner_command

# Small vectors and dense layers, so that the link's delay counts and its bandwidth does not.
MODEL = [
    "--model=dlrm",
    "--use_synthetic_data",
    "--slot_num=8",
    "--bottom_mlp=32,8",
    "--top_mlp=32,1",
]
MODEL += ["--global_batch_size=256", "--optimizer=rowwise_adagrad", "--steps=150"]


def step_ms(hosts, runner, flags):
    launch = [*hosts.on("alpha"), *project_launcher(runner, 2), "-f", "hostfile", "-i", "eth0"]
    command = runner_command(runner, 2, *MODEL, *flags, "--output_dir=out")
    run([*launch, *command], cwd=hosts.folder, **hosts.env)
    return json.loads((hosts.folder / "out/run.json").read_text())["step_ms"]["median"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runner", default="run_sok_mpi")
    parser.add_argument("--milliseconds", type=float, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args, flags = parser.parse_known_args()
    times = {case: [] for case in itertools.product((False, True), (0, args.milliseconds))}
    with tempfile.TemporaryDirectory() as folder, Hosts(Path(folder)) as hosts:
        (hosts.folder / "hostfile").write_text("alpha slots=1\nbeta slots=1\n")
        for _, (overlap, delay) in itertools.product(range(args.repeats), times):
            with hosts.delaying("beta", delay):
                own = flags if overlap else [*flags, "--no_overlap"]
                times[overlap, delay].append(step_ms(hosts, args.runner, own))
    costs = {}
    for overlap in (False, True):
        near, far = (times[overlap, delay] for delay in (0, args.milliseconds))
        costs[overlap] = statistics.median(far) - statistics.median(near)
        spread = [" ".join(f"{ms:.2f}" for ms in each) for each in (near, far)]
        print(
            f"overlap={overlap}: {spread[0]} ms a step, {spread[1]} delayed; it costs {costs[overlap]:.2f} ms"
        )
    print(
        f"With overlap the delay costs {costs[True] / costs[False]:.2f} of what it costs without."
    )


if __name__ == "__main__":
    main()
