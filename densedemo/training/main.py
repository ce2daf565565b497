"""The entry point of every runner."""

import signal
from collections.abc import Sequence
from dataclasses import replace

from densedemo.cluster import startup, watch
from densedemo.cluster.allocator import use_allocator
from densedemo.training import exits
from densedemo.training.config import Runner, parse


def main(runner: Runner, argv: Sequence[str] | None = None) -> None:
    with exits.ending_the_job() as joined:
        config = parse(runner, argv)
        system = config.system
        allocator = use_allocator(system.allocator)
        watch.start(system.timeout, "set-up", watch.Pace.LONG)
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
        with watch.phase("leaving", watch.Pace.BRIEF):
            cluster.gather(lambda: None)  # the first has printed and written everything
        if result["interrupted"]:
            exits.leave(128 + signal.Signals[result["interrupted"]], together=True)
