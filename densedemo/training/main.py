"""The entry point of every runner."""

import signal
import traceback
from collections.abc import Sequence
from dataclasses import replace

from densedemo.cluster import startup
from densedemo.cluster.allocator import use_allocator
from densedemo.errors import DenseDemoError
from densedemo.training import exits
from densedemo.training.config import Runner, parse


def main(runner: Runner, argv: Sequence[str] | None = None) -> None:
    cluster = None
    try:
        config = parse(runner, argv)
        system = config.system
        allocator = use_allocator(system.allocator)
        transport = "tensorflow" if runner.baseline else system.transport
        tuning = startup.Tuning(system.inter, system.intra, system.affinity, transport)
        cluster = startup.join(
            runner.backend, system.device, system.num_devices, system.verbose, tuning
        )
        from densedemo.training.loop import train  # imports TensorFlow, which `join` has set up

        train(replace(config, system=replace(system, allocator=allocator)), cluster)
    except DenseDemoError as error:
        exits.fail(error, cluster)
    except SystemExit as request:  # from a user's model function, once there is a cluster
        if cluster is None or not request.code:
            raise
        exits.fail(DenseDemoError(f"the model's code called sys.exit({request.code!r})."), cluster)
    except KeyboardInterrupt:
        exits.leave(128 + signal.SIGINT)
    except BrokenPipeError:
        exits.leave(128 + signal.SIGPIPE)
    except Exception:
        traceback.print_exc()
        exits.leave(1)
