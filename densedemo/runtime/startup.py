"""Loads TensorFlow with the right settings and joins the cluster."""

import importlib
import importlib.util
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from densedemo.errors import DenseDemoError
from densedemo.runtime import gpu_choice, watchdog
from densedemo.runtime.host import onednn
from densedemo.runtime.launch import Launch

if TYPE_CHECKING:
    from densedemo.comm.base import Communicator

BACKENDS = ("mirrored", "mpi", "horovod")


@dataclass(frozen=True)
class Tuning:
    inter: int | None = None  # TensorFlow's threads between ops, and within one
    intra: int | None = None
    pin: bool = False
    transport: str = "auto"  # of the mpi backend: "mpi" or "tensorflow"
    table_device: str = "auto"
    bfloat16: bool = False  # whether the model computes in it


def join(
    backend: str = "auto",
    device: str = "auto",
    num_devices: int | None = None,
    verbose: bool = True,
    tuning: Tuning | None = None,
) -> "Communicator":
    """Every process of a job calls this once, before TensorFlow runs any op."""
    launch, tuning = Launch.detect(), tuning or Tuning()
    if backend == "auto":
        horovod = launch.by_horovodrun and importlib.util.find_spec("horovod")
        backend = "horovod" if horovod else "mpi" if launch.launcher else "mirrored"
    if backend not in BACKENDS:
        raise DenseDemoError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}.")
    if backend == "mirrored" and launch.size > 1:
        raise DenseDemoError(
            f"MirroredStrategy drives all devices from one process, but {launch.size} were "
            "launched. Start it without a launcher, or use run_sok_mpi or run_sok_horovod."
        )
    if backend != "mirrored" and num_devices not in (None, 1):
        raise DenseDemoError(
            f"the {backend} backend has one device a process. Leave out --num_devices and "
            f"launch {num_devices} processes, or use run_sok_mirrored."
        )
    load_tensorflow(verbose, tuning.bfloat16)
    from densedemo.runtime import devices

    module = importlib.import_module(f"densedemo.comm.{backend}")
    options = [tuning.transport] if backend == "mpi" else []
    with watchdog.phase("waiting for the other workers to join", watchdog.Pace.BRIEF):
        with nullcontext() if verbose else _held_stderr():
            chosen = devices.configure(launch, device, num_devices, backend == "mirrored", tuning)
        cluster: Communicator = module.join(launch, chosen, *options)
        watchdog.link(cluster)
        # For workers that could not compare GPUs beforehand, such as pods on one node.
        gpu_choice.check_distinct(cluster.gather(lambda: chosen.gpu_uuid))
    return cluster


def load_tensorflow(verbose: bool, bfloat16: bool = False) -> None:
    """Imports TensorFlow and Keras. Whatever the user set in the environment wins."""
    onednn.choose(bfloat16)
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    if not verbose:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with nullcontext() if verbose else _held_stderr():
        import keras
        import tensorflow as tf
    if not verbose:
        tf.get_logger().setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="(tensorflow|keras|horovod)")
    if keras.backend.backend() != "tensorflow":
        raise DenseDemoError(
            f"Keras runs on {keras.backend.backend()} here. Set KERAS_BACKEND=tensorflow."
        )


@contextmanager
def _held_stderr() -> Iterator[None]:
    """Drops what C++ code logs before it reads the log level, unless the block meets a bug."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception as error:
            if not isinstance(error, DenseDemoError):
                held.seek(0)
                os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
