"""The entry point of every runner. It parses the flags, joins the job, and trains."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from densedemo import startup
from densedemo.errors import DenseDemoError
from densedemo.ps.cluster import local
from densedemo.runner.config import RUNNERS, RunConfig
from densedemo.runner.parser import parse
from densedemo.runtime import exits, watchdog
from densedemo.runtime.host.allocator import use_allocator
from densedemo.runtime.launch import Launch


def main(runner: str, argv: Sequence[str] | None = None) -> None:
    """Runs the runner of this name. An error or a signal ends the whole job, with its exit status."""
    with exits.ending_the_job():
        config = parse(RUNNERS[runner], argv)
        pod = Launch.detect().pod
        if config.servers.num_ps and not pod:
            exits.leave(_run_on_this_host(config, argv))
        local.end_with_the_launcher()
        system = replace(config.system, allocator=use_allocator(config.system.allocator))
        watchdog.start(system.timeout, "set-up", watchdog.Pace.LONG)
        context = startup.start(config.settings())
        # These import TensorFlow, which is set up by now.
        from densedemo.runner import job
        from densedemo.runner.loop import Loop

        if pod:
            from densedemo.runner import pods

            pods.take_role(pod.role, config, context)
        with job.claiming_outputs(config.files, context.comm):
            loop = Loop(job.prepare(replace(config, system=system), context))
            loop.run()
        with watchdog.phase("leaving", watchdog.Pace.BRIEF):
            context.comm.barrier()  # After it, the first has printed and written everything.
        if loop.signals.stop_signal:
            exits.leave(128 + loop.signals.stop_signal, all_workers=True)
        if pod:
            exits.leave(0, all_workers=True)


def _run_on_this_host(config: RunConfig, argv: Sequence[str] | None) -> int:
    """Starts the pods that --num_ps asks for, each with this command line, and returns the job's status."""
    if Launch.detect().size > 1:
        raise DenseDemoError(
            "--num_ps starts the job's processes itself. Run it without a launcher."
        )
    command = ["-m", f"densedemo.{config.runner.name}", *(sys.argv[1:] if argv is None else argv)]
    counts = {
        "ps": config.servers.num_ps or 1,
        "worker": config.servers.num_workers or 1,
        "chief": 1,
    }
    return local.run(command, counts, can_resume=bool(config.checkpoints.checkpoint_dir))
