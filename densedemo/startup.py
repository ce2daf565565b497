"""The one way in which a process starts, be it a user's program, a runner or a command."""

import atexit
import functools
import importlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, ParamSpec

from densedemo import console, layers, limits, plugins
from densedemo.comm import backends
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime import exits, loading, watchdog
from densedemo.runtime.launch import Launch
from densedemo.runtime.process import current_launch, this_process
from densedemo.runtime.settings import DEFAULT_TIMEOUT, Settings

if TYPE_CHECKING:  # These import TensorFlow, which must wait for the settings.
    from densedemo.comm.base import Communicator
    from densedemo.embedding.context import Context
    from densedemo.embedding.engine import Engine

P = ParamSpec("P")
# Outside `layers/`, these modules have classes that a `.keras` file can name.
_MODULES_WITH_KERAS_CLASSES = (
    "embedding.layer",
    "embedding.lookup.sequences",
    "training.optimizer",
    "training.schedule",
)


def _same_arguments_each_time(function: Callable[P, "Context"]) -> Callable[P, "Context"]:
    """Notes the first call's arguments on the context, and refuses a call that states other values.

    This wraps `init`, because a function cannot tell a stated argument from one that was left out.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> "Context":
        context = function(*args, **kwargs)
        stated = inspect.signature(function).bind(*args, **kwargs)
        if not context.init_arguments:
            stated.apply_defaults()
            context.init_arguments = stated.arguments
        for name, value in stated.arguments.items():
            if value != context.init_arguments[name]:
                raise DenseDemoError(
                    f"densedemo.init has run with {name}={context.init_arguments[name]!r}, and cannot "
                    f"change it to {value!r}. Start a new process, or restart the notebook's kernel."
                )
        return context

    return call


@_same_arguments_each_time
def init(
    backend: str = "auto",
    *,
    device: str = "auto",
    num_devices: int | None = None,
    kernels: str = "auto",
    seed: int = 0,
    table_device: str = "auto",
    table_cache_mb: float | None = None,
    table_host_cache_mb: float | None = None,
    table_dir: str | os.PathLike[str] | None = None,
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
        table_device: "cpu" keeps the tables of GPU workers in host memory, and "disk" any tables in
            scratch files under `table_dir`.
        table_cache_mb: each worker's cache of those rows, in the memory that it computes in. It
            changes no result. A disk needs one.
        table_host_cache_mb: each worker's second cache, between a GPU and a disk.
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
    settings = Settings(
        backend=backend,
        device=device,
        num_devices=_device_count(num_devices),
        table_device=table_device,
        table_cache_mb=table_cache_mb,
        table_host_cache_mb=table_host_cache_mb,
        table_dir=None if table_dir is None else os.fspath(table_dir),
        kernels=kernels,
        seed=seed,
        transport=transport,
        verbose=True,
    )
    launch = detect_launch(in_program=True)
    if launch.has_peers:
        watchdog.start(timeout, "the program's own code", watchdog.Pace.FREE)
        _end_job_on_uncaught_exception()
    context = start(settings)
    if launch.size > 1:
        atexit.register(_check_that_all_leave, context.comm)
    if context.devices.warning:
        console.warn(context.devices.warning)
    return context


def detect_launch(in_program: bool) -> Launch:
    """Returns this process's place in its job. One that a plug-in knows is noted for the whole process."""
    for plugin in plugins.installed():
        if launch := plugin.detect_launch(in_program):
            this_process().launch = launch
    return current_launch()


def start(settings: Settings) -> "Context":
    """Joins the job with all the settings that a runner has, and returns the new current context.

    Unlike `init` it can be called again, and then gives the same workers a new engine.
    """
    more_backends: dict[str, str] = {}
    for plugin in plugins.installed():
        settings = plugin.adjust_settings(settings)
        more_backends.update(plugin.backends)
    comm = backends.join(settings, more_backends)
    import keras

    from densedemo.embedding.context import Context, make_current
    from densedemo.keras_compat.eager_tags import ValueTags
    from densedemo.keras_compat.keras_step import KerasFrames

    is_first = comm.leads
    engine = _new_engine(comm, settings)
    context = Context(engine, is_first, KerasFrames(engine), ValueTags())
    make_current(context)
    keras.utils.set_random_seed(settings.seed)
    _register_keras_classes()
    return context


def _new_engine(comm: "Communicator", settings: Settings) -> "Engine":
    """Returns the engine of the first plug-in that offers one, or else the sharded engine."""
    from densedemo.embedding.sharded import sharded_engine

    for plugin in plugins.installed():
        if engine := plugin.new_engine(comm, settings):
            return engine
    assert settings.engine == "densedemo", f"no plug-in has the engine {settings.engine!r}"
    announce = console.info if comm.is_first else lambda _: None
    return sharded_engine(comm, settings.seed, settings.kernels, announce, settings.tiers)


def _register_keras_classes() -> None:
    """Imports every module that registers a class with Keras, so that `load_model` finds them all."""
    of_layers = [f"layers.{module.name}" for module in pkgutil.iter_modules(layers.__path__)]
    for name in (*_MODULES_WITH_KERAS_CLASSES, *of_layers):
        importlib.import_module(f"densedemo.{name}")


def _device_count(stated: int | None) -> int | None:
    """Returns the number of devices that the argument or else the environment states, if any."""
    source = "num_devices" if stated else "DENSEDEMO_NUM_DEVICES"
    if not (value := stated or os.environ.get(source)):
        return None
    if not (str(value).isdecimal() and int(value)):
        raise DenseDemoError(f"{source} must be a whole number above 0, not {value!r}.")
    limits.DEVICES.check(int(value), source)
    return int(value)


def _end_job_on_uncaught_exception() -> None:
    """Makes an uncaught exception end all processes, which would otherwise wait for this one."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, SharedError):
            exits.fail(error)
        exits.crash(lambda: previous(kind, error, trace))

    sys.excepthook = hook


def _check_that_all_leave(comm: "Communicator") -> None:
    """A collective at the exit, which fails the job if another process has more work to do."""
    from densedemo.comm.messages import OUT_OF_STEP

    with watchdog.phase("leaving", watchdog.Pace.LEAVING):
        if not comm.messages.all_are_leaving():
            console.report_error(OUT_OF_STEP)
            exits.leave(1)
