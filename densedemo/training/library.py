"""`densedemo.init`: how a user's own program joins the cluster."""

import atexit
import importlib
import os
import sys
from types import TracebackType
from typing import TYPE_CHECKING

from densedemo import console
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime import exits, startup, watchdog
from densedemo.runtime.launch import Launch

if TYPE_CHECKING:
    from densedemo.comm.base import Communicator


def init(
    backend: str = "auto",
    *,
    device: str = "auto",
    num_devices: int | None = None,
    kernels: str = "auto",
    seed: int = 0,
    table_device: str = "auto",
    timeout: float = watchdog.DEFAULT_TIMEOUT,
) -> "Communicator":
    """Joins the cluster. Every process calls it before it creates a tensor, dataset or model.

    Args:
        backend: "mirrored", "mpi" or "horovod". "auto" follows the launcher: Horovod under
            horovodrun, MultiWorkerMirroredStrategy under mpiexec, else MirroredStrategy.
        device: "cpu", "gpu", or "auto" for GPUs where there are any.
        num_devices: the workers under MirroredStrategy; by default `$DENSEDEMO_NUM_DEVICES`,
            else all GPUs, else one.
        kernels: "native", "cuda", "portable", or "auto": native for tables in host memory, and
            cuda for tables on a GPU.
        seed: of the tables' initial values, of shuffling, and of Keras, NumPy and Python.
        table_device: "cpu" keeps the tables of GPU workers in host memory.
        timeout: a job of several processes ends so many seconds after one dies, freezes or hangs.

    A later call returns the same cluster, and changes nothing.
    """
    startup.load_tensorflow(verbose=True)
    import keras

    from densedemo.embedding.engines import base
    from densedemo.embedding.engines.sharded import ShardedEngine

    if base.is_active():
        return base.active_engine().cluster
    if not timeout >= 5:
        raise DenseDemoError(f"timeout must be 5 seconds or more, not {timeout}.")
    if Launch.detect().size > 1:
        watchdog.start(timeout, "the program's own code", watchdog.Pace.FREE)
    count, tuning = (
        num_devices or _devices_from_environment(),
        startup.Tuning(table_device=table_device),
    )
    cluster = startup.join(backend, device, count, tuning=tuning)
    if cluster.process_count > 1:
        _end_job_on_failure(cluster)
    if cluster.devices.warning:
        console.warn(cluster.devices.warning)
    announce = console.info if cluster.is_first else lambda _: None
    base.activate(ShardedEngine(cluster, seed, kernels, announce))
    keras.utils.set_random_seed(seed)
    for module in (
        "embedding.optimizer",
        "layers.interaction",
    ):  # registers their classes with Keras
        importlib.import_module(f"densedemo.{module}")
    return cluster


def _devices_from_environment() -> int | None:
    text = os.environ.get("DENSEDEMO_NUM_DEVICES")
    if text and not (text.isdecimal() and int(text)):
        raise DenseDemoError(f"DENSEDEMO_NUM_DEVICES must be a whole number above 0, not {text!r}.")
    return int(text) if text else None


def _end_job_on_failure(cluster: "Communicator") -> None:
    from densedemo.comm.base import OUT_OF_STEP

    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, SharedError):
            exits.fail(error, cluster)
        exits.crash(cluster, lambda: previous(kind, error, trace))

    def on_exit() -> None:
        with watchdog.phase("leaving", watchdog.Pace.LEAVING):
            if not cluster.all_are_leaving():
                console.report_error(OUT_OF_STEP)
                exits.leave(1)

    sys.excepthook = hook
    atexit.register(on_exit)
