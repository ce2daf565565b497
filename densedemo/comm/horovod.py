"""The Horovod back end. Horovod's Keras helpers break on Keras 3, so only its collectives are used."""

import importlib
import os
from collections.abc import Callable
from types import ModuleType

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm.base import Communicator
from densedemo.comm.collectives import Splits
from densedemo.comm.firewall.libraries import confining_mpi_and_gloo
from densedemo.comm.gpus import GpuCommunicator
from densedemo.errors import DenseDemoError
from densedemo.runtime.devices import Devices
from densedemo.runtime.launch import Launch
from densedemo.runtime.settings import Settings


def join(launch: Launch, devices: Devices, settings: Settings) -> Communicator:
    """Starts Horovod, over MPI or Gloo, and returns the communicator."""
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
    # A collective on a GPU then ends when it is queued. Otherwise Horovod waits until it has run.
    os.environ.setdefault("HOROVOD_ENABLE_ASYNC_COMPLETION", "1")
    with confining_mpi_and_gloo(launch):
        hvd.init()
    if hvd.size() != launch.size and launch.launcher:
        raise DenseDemoError(
            f"the launcher started {launch.size} processes, but Horovod sees {hvd.size()}: it was "
            "built for another MPI. Run `densedemo install-horovod` again; under Slurm, use "
            "`srun --mpi=pmix`."
        )
    hosts = HorovodCommunicator(devices, hvd)
    return HorovodNcclCommunicator(hosts, hvd) if devices.gpus and hvd.nccl_built() else hosts


class HorovodCommunicator(Communicator):
    """Sends tensors through host memory.

    Horovod matches ops by name. Here they run in one order, so a name for each kind and lane
    is enough, and workers may trace their graphs differently. With one all-reduce under way,
    Horovod's fusion, which depends on timing, has nothing to fuse.
    """

    name = "Horovod"

    def __init__(self, devices: Devices, hvd: ModuleType) -> None:
        super().__init__(devices, hvd.rank(), hvd.size())
        self._hvd = hvd

    def call(
        self, collective: Callable[..., Tensor], name: str, value: Tensor, **options: object
    ) -> Tensor:
        """Calls one of Horovod's collectives under exactly this name, whatever scope it is traced in.

        Horovod's ops are stateless. So TensorFlow would run one while it optimises, if its input is a
        constant, and drop one whose result is unused. Both happen on just the worker whose batch is
        empty. So both tensors are sliced from a zero that only a variable knows, and an op with a side
        effect takes the result's size. Nothing is copied, and the host does not wait for a GPU.
        """
        with tf.control_dependencies(None), self.on_host():
            zero = tf.cast(self._order.token, tf.int32)
        opaque = value[zero:]
        with tf.name_scope("horovod"):
            results = collective(opaque, name=name, ignore_name_scope=True, **options)
        result = tf.nest.flatten(results)[0]
        size = tf.size(result[zero:])
        with self.on_host():
            tf.raw_ops.Assert(condition=True, data=[size])
        return result

    def _all_gather(self, value: Tensor) -> Tensor:
        with self.on_host():
            return self.call(self._hvd.allgather, "all_gather", value)

    def _all_reduce(self, value: Tensor) -> Tensor:
        with self.on_host():
            return self.call(self._hvd.allreduce, "all_reduce", value, op=self._hvd.Sum)

    def _all_to_all(self, values: Tensor, splits: Splits, lane: int) -> Tensor:
        with self.on_host():
            sent = tf.cast(splits.sent, tf.int32)
            return self.call(self._hvd.alltoall, f"all_to_all_{lane}", values, splits=sent)


class HorovodNcclCommunicator(GpuCommunicator):
    """Sends tensors from GPU to GPU, with a Horovod that was built with NCCL."""

    name = "Horovod, data by NCCL"

    def __init__(self, hosts: HorovodCommunicator, hvd: ModuleType) -> None:
        super().__init__(hosts)
        self._call = hosts.call
        self._hvd = hvd

    def _all_reduce(self, value: Tensor) -> Tensor:
        with self._on_gpu():
            return self._call(self._hvd.allreduce, "gpu_all_reduce", value, op=self._hvd.Sum)

    def _all_to_all(self, values: Tensor, splits: Splits, lane: int) -> Tensor:
        with tf.control_dependencies(None), self.on_host():  # The host need not wait for its turn.
            sent = tf.cast(splits.sent, tf.int32)
        with self._on_gpu():
            return self._call(self._hvd.alltoall, f"gpu_all_to_all_{lane}", values, splits=sent)
