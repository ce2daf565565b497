"""The entry point of every runner."""

import signal
from collections.abc import Sequence
from dataclasses import replace

from densedemo.runtime import exits, startup, watchdog
from densedemo.runtime.host.allocator import use_allocator
from densedemo.training.config import Runner, parse


def main(runner: Runner, argv: Sequence[str] | None = None) -> None:
    with exits.ending_the_job() as joined:
        config = parse(runner, argv)
        system = config.system
        allocator = use_allocator(system.allocator)
        watchdog.start(system.timeout, "set-up", watchdog.Pace.LONG)
        transport = "tensorflow" if runner.baseline else system.transport
        tuning = startup.Tuning(
            system.inter,
            system.intra,
            system.affinity,
            transport,
            system.table_device,
            bfloat16=system.precision == "bf16",
        )
        cluster = startup.join(
            runner.backend, system.device, system.num_devices, system.verbose, tuning
        )
        joined.append(cluster)
        from densedemo.training.loop import train  # imports TensorFlow, which `join` has set up

        result = train(replace(config, system=replace(system, allocator=allocator)), cluster)
        with watchdog.phase("leaving", watchdog.Pace.BRIEF):
            cluster.gather(lambda: None)  # the first has printed and written everything
        if result["interrupted"]:
            exits.leave(128 + signal.Signals[result["interrupted"]], together=True)
