"""The entry point of every runner: parse, start, train."""

import signal
from collections.abc import Sequence
from dataclasses import replace

from densedemo import startup
from densedemo.runtime import exits, watchdog
from densedemo.runtime.host.allocator import use_allocator
from densedemo.training.config import RUNNERS
from densedemo.training.parser import parse


def main(runner: str, argv: Sequence[str] | None = None) -> None:
    with exits.ending_the_job():
        config = parse(RUNNERS[runner], argv)
        system = replace(config.system, allocator=use_allocator(config.system.allocator))
        watchdog.start(system.timeout, "set-up", watchdog.Pace.LONG)
        context = startup.start(config.settings())
        from densedemo.training import job, loop  # these import TensorFlow, set up by now

        with job.claiming_outputs(config.files, context.comm):
            record = loop.train(job.prepare(replace(config, system=system), context))
        with watchdog.phase("leaving", watchdog.Pace.BRIEF):
            context.comm.barrier()  # the first has printed and written everything
        if record["interrupted"]:
            exits.leave(128 + signal.Signals[record["interrupted"]], all_workers=True)
