"""Horovod, over MPI or Gloo. Its Keras helpers break on Keras 3, so only its collectives are used."""

import importlib
import os
from typing import Any

import tensorflow as tf

from densedemo.comm.base import Communicator, Splits
from densedemo.errors import DenseDemoError
from densedemo.runtime.devices import Devices
from densedemo.runtime.launch import Launch
from densedemo.runtime.settings import Settings


def join(launch: Launch, devices: Devices, settings: Settings) -> Communicator:
    if launch.addresses and launch.size > 1:
        raise DenseDemoError(
            "Horovod cannot find its peers from TF_CONFIG. Use run_sok_mpi, which can, or start "
            "the job with horovodrun, mpiexec or an MPIJob."
        )
    try:
        hvd = importlib.import_module("horovod.tensorflow")
    except (ImportError, OSError, tf.errors.NotFoundError) as error:
        raise DenseDemoError(
            f"Horovod is not installed for this TensorFlow ({str(error).splitlines()[0]}). Run "
            "`densedemo install-horovod`, or use run_sok_mirrored or run_sok_mpi."
        ) from error
    # Horovod's own thread polls MPI all the time, on cores that the step needs.
    os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
    # Each collective waits for Horovod's next cycle, of 1 ms by default, in the hope of fusing it.
    os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.2")
    hvd.init()
    if hvd.size() != launch.size and launch.launcher:
        raise DenseDemoError(
            f"the launcher started {launch.size} processes, but Horovod sees {hvd.size()}: it was "
            "built for another MPI. Run `densedemo install-horovod` again; under Slurm, use "
            "`srun --mpi=pmix`."
        )
    return HorovodCommunicator(devices, hvd)


class HorovodCommunicator(Communicator):
    """Horovod matches ops by name. Here they run in one order, so a name for each kind and lane
    is enough, and workers may trace their graphs differently. With one all-reduce in flight,
    Horovod's fusion, which depends on timing, has nothing to fuse.
    """

    name = "Horovod"

    def __init__(self, devices: Devices, hvd: Any) -> None:
        super().__init__(devices, hvd.rank(), hvd.size())
        self._hvd = hvd

    def _all_gather(self, value: tf.Tensor) -> tf.Tensor:
        # Adds zero. Given a constant, TensorFlow would run this stateless op while optimising.
        value += tf.cast(self._order_token, value.dtype)
        with tf.name_scope("horovod"):
            return self._hvd.allgather(value, name="all_gather", ignore_name_scope=True)

    def _all_reduce(self, value: tf.Tensor) -> tf.Tensor:
        with tf.name_scope("horovod"):
            return self._hvd.allreduce(
                value, op=self._hvd.Sum, name="all_reduce", ignore_name_scope=True
            )

    def _all_to_all(self, values: tf.Tensor, splits: Splits, lane: int) -> tf.Tensor:
        with self.on_host():
            sent = tf.cast(splits.sent, tf.int32) + tf.cast(self._order_token, tf.int32)  # as above
        with tf.name_scope("horovod"):
            name = f"all_to_all_{lane}"
            return self._hvd.alltoall(values, sent, name=name, ignore_name_scope=True)[0]
