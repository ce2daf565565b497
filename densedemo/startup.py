"""The one way in which a process starts, be it a user's program, a runner or a command."""

import atexit
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec

from densedemo import console, limits
from densedemo.comm import backends
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime import exits, loading, watchdog
from densedemo.runtime.launch import Launch
from densedemo.runtime.settings import DEFAULT_TIMEOUT, Settings

if TYPE_CHECKING:  # these import TensorFlow, which must wait for the settings
    from densedemo.comm.base import Communicator
    from densedemo.embedding.context import Context
    from densedemo.embedding.engine import Engine

P = ParamSpec("P")


def _once(function: Callable[P, "Context"]) -> Callable[P, "Context"]:
    """Lets a later call return the same context, unless it states an argument that was otherwise."""
    signature, first = inspect.signature(function), dict[str, Any]()

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> "Context":
        stated = signature.bind(*args, **kwargs).arguments
        for name in (name for name in stated if first and stated[name] != first[name]):
            raise DenseDemoError(
                f"densedemo.init has run with {name}={first[name]!r}, and cannot change it to "
                f"{stated[name]!r}. Start a new process, or restart the notebook's kernel."
            )
        context = function(*args, **kwargs)
        first.update(first or {n: p.default for n, p in signature.parameters.items()} | stated)
        return context

    return call


@_once
def init(
    backend: str = "auto",
    *,
    device: str = "auto",
    num_devices: int | None = None,
    kernels: str = "auto",
    seed: int = 0,
    table_device: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    transport: str = "auto",
) -> "Context":
    """Joins the job. Every process calls it before it creates a tensor, dataset or model.

    Args:
        backend: "mirrored", "mpi", "horovod" or "ps". "auto" is "mirrored" without a launcher,
            "horovod" under horovodrun, "ps" if TF_CONFIG lists parameter servers, and else "mpi".
            On a server this call never returns.
        device: "cpu", "gpu", or "auto" for GPUs where there are any.
        num_devices: the workers under MirroredStrategy; by default `$DENSEDEMO_NUM_DEVICES`,
            else all GPUs, else one.
        kernels: "native", "cuda", "portable", or "auto": native for tables in host memory, and
            cuda for tables on a GPU.
        seed: of the tables' initial values, of shuffling, and of Keras, NumPy and Python.
        table_device: "cpu" keeps the tables of GPU workers in host memory.
        timeout: a job of several processes ends so many seconds after one dies, freezes or hangs.
        transport: how the "mpi" backend moves data: "nccl", "mpi", "tensorflow", or "auto": nccl
            between GPUs, and else mpi where there is one.

    Returns:
        The process's `Context`. A later call returns the same one, and is refused if it gives an argument
        another value.

    Example:
        context = densedemo.init(seed=0)
        if context.is_first:
            print(context.size, "workers")
    """
    loading.load_tensorflow(verbose=True)
    from densedemo.embedding.context import current_or_none

    if context := current_or_none():
        return context
    if not timeout >= 5:
        raise DenseDemoError(f"timeout must be 5 seconds or more, not {timeout}.")
    count = _device_count(num_devices)
    launch = Launch.detect()
    if launch.pod and launch.pod.role == "evaluator":
        raise DenseDemoError(
            "only run_ps has an evaluator. In a program, the chief calls trainer.evaluate."
        )
    if (several := launch.size > 1) or launch.pod:
        watchdog.start(timeout, "the program's own code", watchdog.Pace.FREE)
        _end_job_on_uncaught_exception()
    choices = backend, device, count, table_device
    context = start(
        Settings(*choices, kernels=kernels, seed=seed, transport=transport, verbose=True)
    )
    if several:
        atexit.register(_check_that_all_leave, context.comm)
    if context.devices.warning:
        console.warn(context.devices.warning)
    return context


def start(settings: Settings) -> "Context":
    """`init`, with all of the runners' settings. A later call gives the same workers a new engine."""
    comm = backends.join(settings)
    import keras

    from densedemo.embedding.context import Context, make_current

    context = Context(comm, _new_engine(comm, settings))
    make_current(context)
    keras.utils.set_random_seed(settings.seed)
    for module in (
        "embedding.layer",
        "training.optimizer",
        "layers.interaction",
        "layers.dropout",
    ):
        importlib.import_module(f"densedemo.{module}")  # registers its classes with Keras
    return context


def _new_engine(comm: "Communicator", settings: Settings) -> "Engine":
    from densedemo.baselines import baseline, nvidia, plain
    from densedemo.embedding import sharded

    announce = console.info if comm.is_first else lambda _: None
    if comm.pod and comm.pod.role != "evaluator":
        return _engine_among_servers(comm, settings)
    if settings.engine == "plain":
        if comm.size > 1:
            raise SharedError(
                "--tf is for one worker, or for parameter servers. For several workers, use run_tf."
            )
        return plain.PlainEngine(comm, settings.seed)
    if settings.engine == "baseline":
        return baseline.BaselineEngine(comm, settings.seed)
    if settings.engine == "nvidia":
        return nvidia.NvidiaEngine(comm, settings.seed)
    return sharded.ShardedEngine(comm, settings.seed, settings.kernels, announce)


def _engine_among_servers(comm: Any, settings: Settings) -> "Engine":
    """Pods that need no model go to work from here."""
    from densedemo.kernels.choice import choose_kernels
    from densedemo.ps import engine, server
    from densedemo.ps.stock import strategy

    role, is_stock = comm.pod.role, settings.engine == "plain"
    if role != "chief" and is_stock:
        strategy.serve(comm)
    if role == "ps":
        server.serve(
            comm.follower, choose_kernels("native", comm, lambda _: None), settings.memory_limit_gb
        )
    if role == "worker":
        comm.follower.join()
        return engine.ServedEngine(comm, settings.seed, lambda _: None)
    served = None if is_stock else engine.ServedEngine(comm, settings.seed, console.info)
    comm.chief.await_servers()
    return served or strategy.StrategyEngine(comm, settings.seed)


def _device_count(stated: int | None) -> int | None:
    source = "num_devices" if stated else "DENSEDEMO_NUM_DEVICES"
    if not (value := stated or os.environ.get(source)):
        return None
    if not (str(value).isdecimal() and int(value)):
        raise DenseDemoError(f"{source} must be a whole number above 0, not {value!r}.")
    limits.DEVICES.check(int(value), source)
    return int(value)


def _end_job_on_uncaught_exception() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, SharedError):
            exits.fail(error)
        exits.crash(lambda: previous(kind, error, trace))

    sys.excepthook = hook


def _check_that_all_leave(comm: "Communicator") -> None:
    from densedemo.comm.messages import OUT_OF_STEP

    with watchdog.phase("leaving", watchdog.Pace.LEAVING):
        if not comm.messages.all_are_leaving():
            console.report_error(OUT_OF_STEP)
            exits.leave(1)
