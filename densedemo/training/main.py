"""The entry point of every runner."""

import signal
import traceback
from collections.abc import Sequence

from densedemo.cluster import startup
from densedemo.errors import DenseDemoError
from densedemo.training import exits
from densedemo.training.config import Runner, parse


def main(runner: Runner, argv: Sequence[str] | None = None) -> None:
    cluster = None
    try:
        config = parse(runner, argv)
        system = config.system
        startup.keep_freed_memory()
        cluster = startup.join(runner.backend, system.device, system.num_devices, system.verbose)
        from densedemo.training.loop import train  # imports TensorFlow, which `join` has set up

        train(config, cluster)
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
