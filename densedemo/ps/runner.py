"""The program behind `run_ps`. Nothing here imports TensorFlow before the process has joined its job."""

import sys
from collections.abc import Sequence

from densedemo.errors import DenseDemoError
from densedemo.ps.cluster import local
from densedemo.ps.cluster.pod import detect_pod
from densedemo.ps.flags import ServerConfig
from densedemo.ps.plugin import RUNNER
from densedemo.runner import program
from densedemo.runner.config import RunConfig
from densedemo.runner.parser import parse
from densedemo.runtime import exits
from densedemo.runtime.launch import Launch


def main(argv: Sequence[str] | None = None) -> None:
    """Acts as a pod, as the launcher of all pods, or without servers as a lone worker."""
    with exits.ending_the_job():
        config = parse(RUNNER, argv)
        pod = detect_pod()
        if config.group(ServerConfig).num_ps and not pod:
            exits.leave(_launch_pods(config, sys.argv[1:] if argv is None else argv))
        local.end_with_the_launcher()
        config, context = program.join(config)
        if not pod:
            program.train(config, context)
            return
        from densedemo.ps import pod_programs

        pod_programs.run(config, context)
        exits.leave(0, all_workers=True)


def _launch_pods(config: RunConfig, argv: Sequence[str]) -> int:
    """Starts the pods that --num_ps asks for, each with this command line, and returns the job's status."""
    if Launch.detect().size > 1:
        raise DenseDemoError(
            "--num_ps starts the job's processes itself. Run it without a launcher."
        )
    flags = config.group(ServerConfig)
    counts = {"ps": flags.num_ps or 1, "worker": flags.num_workers or 1, "chief": 1}
    arguments = ["-m", f"densedemo.{RUNNER.name}", *argv]
    return local.run(arguments, counts, can_resume=bool(config.checkpoints.checkpoint_dir))
