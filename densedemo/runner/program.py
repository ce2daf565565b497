"""The two halves of a runner's program: joining the job, and training in it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from densedemo import startup
from densedemo.runner.config import RunConfig
from densedemo.runtime import exits, watchdog
from densedemo.runtime.host.allocator import use_allocator

if TYPE_CHECKING:  # These import TensorFlow, which must wait for the settings.
    from densedemo.embedding.context import Context
    from densedemo.runner.topology import Topology


def join(config: RunConfig) -> tuple[RunConfig, "Context"]:
    """Sets this process up. Returns the config with the allocator that is in use, and the context."""
    startup.detect_launch(in_program=False)
    system = replace(config.system, allocator=use_allocator(config.system.allocator))
    watchdog.start(system.timeout, "set-up", watchdog.Pace.LONG)
    return replace(config, system=system), startup.start(config.settings())


def train(config: RunConfig, context: "Context", topology: "Topology | None" = None) -> None:
    """Runs the job to its end. After a signal it ends the process, with the signal's status."""
    from densedemo.runner import job
    from densedemo.runner.loop import Loop

    with job.claiming_outputs(config.files, context.comm):
        loop = Loop(job.prepare(config, context, topology))
        loop.run()
    with watchdog.phase("leaving", watchdog.Pace.BRIEF):
        context.comm.barrier()  # After it, the first has printed and written everything.
    if loop.signals.stop_signal:
        exits.leave(128 + loop.signals.stop_signal, all_workers=True)
