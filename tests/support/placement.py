"""Where TensorFlow would run the real training step on GPUs: `-m tests.support.placement FOLDER RUNNER`.

FOLDER/jobs.json maps names to [workers, flags], and each gets FOLDER/<name>.tsv. The step is traced under
the runner's launcher on logical CPUs with the emulated kernels, and then renamed to GPUs and the real ones.
"""

import ctypes
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

MOST_WORKERS = 2


@dataclass(frozen=True)
class Op:
    name: str
    type: str
    device: str
    input_memory: str  # H or D for each
    output_memory: str
    inputs: list  # the op's name and the output's number
    arguments: list  # the name of each input, and then of each output


def read(path):
    ops = {}
    for line in path.read_text().splitlines():
        *fields, sources, arguments = line.split("\t")
        inputs = [(name, int(i)) for name, _, i in (s.rpartition(":") for s in sources.split())]
        ops[fields[0]] = Op(*fields, inputs, arguments.split())
    return ops


def copies(ops):
    """Each tensor that moves, as (op, output, from, to). A place is "host" or a GPU."""

    def place(op, memory):
        return op.device if memory == "D" else "host"

    edges = [
        (name, output, place(ops[name], ops[name].output_memory[output]), place(op, memory))
        for op in ops.values()
        for (name, output), memory in zip(op.inputs, op.input_memory, strict=True)
    ]
    return {edge for edge in edges if edge[2] != edge[3]}


def sent_to_host(ops):
    """The names of the ops whose results the host takes from a GPU, and so has to wait for."""
    return {name for name, _, _, target in copies(ops) if target == "host"}


def _placer():
    """Its library also gives the kernels' ops their GPU side, which is compiled in haste."""
    from densedemo.embedding.kernels import compilers
    from densedemo.runtime import libraries

    source, ops = Path(__file__).with_name("placer.cc"), compilers.SOURCES / "ops"
    flags = ["-O0", "-w", str(ops / "gpu.cc")]
    sources = [source, *ops.iterdir(), *compilers.SOURCES.glob("common/*")]
    library = libraries.op_library("placer", source, sources, flags)
    library.build()
    libraries.load_ops(library.path)
    place = ctypes.CDLL(str(library.path)).place
    place.restype = ctypes.c_char_p
    return place


def _as_gpu(device):
    return re.sub(r"CPU:([1-9])", lambda match: f"GPU:{int(match[1]) - 1}", device)


def _place(place, function, batch, gpus, folder):
    import tensorflow as tf

    library = function.graph.as_graph_def().library
    library.function.append(function.function_def)
    for node in (node for each in library.function for node in each.node_def):
        node.device = _as_gpu(node.device)
        if "core" in node.attr and node.attr["core"].s == b"cuda-emulated":
            node.attr["core"].s = b"cuda"
    (folder / "functions.pb").write_bytes(library.SerializeToString())
    fed = [t for t in tf.nest.flatten(batch, expand_composites=True) if t is not None]
    with tf.device("/device:CPU:0"):
        inputs = [*fed, tf.identity(0.0), *function.captured_inputs]  # the flags come second
    devices = [_as_gpu(tensor.device.rpartition("device:")[2]) for tensor in inputs]
    name = function.function_def.signature.name
    error = place(bytes(folder), name.encode(), " ".join(devices).encode(), gpus)
    assert not error, error.decode()


def main(folder, runner):
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    logical = [tf.config.LogicalDeviceConfiguration() for _ in range(MOST_WORKERS + 1)]
    tf.config.set_logical_device_configuration(cpu, logical)

    from unittest import mock

    from densedemo.comm import base, mirrored
    from densedemo.embedding.engines import sharded
    from densedemo.embedding.kernels import build
    from densedemo.embedding.kernels.portable.lookup import PortableKernels
    from densedemo.runtime import devices
    from tests.support import internals

    class LogicalGpus(devices.Devices):
        names = property(lambda self: [f"/device:CPU:{i + 1}" for i in range(self.count)])

    class Threads(base.ThreadPoolExecutor):
        """With a GPU, that is where a new thread makes its variables."""

        def submit(self, function):
            def on_first():
                with tf.device("/device:CPU:1"):
                    return function()

            return super().submit(on_first)

    def kernels(choice, *_):
        return chosen[choice].load() if choice in chosen else PortableKernels()

    def on_gpus(workers, table_device):
        count = 1 if joined else workers
        gpus = LogicalGpus(tuple(range(count)), count, 1, 1, None, table_device)
        if not joined:
            return mirrored.join(None, gpus, None)
        hosts = getattr(joined, "_hosts", joined)
        hosts.devices = joined.devices = gpus
        hosts.run = lambda function: [function()]  # the strategy would name the CPU
        return joined

    transport = "nccl" if runner == "run_sok_mpi" else "auto"
    joined = runner != "run_sok_mirrored" and internals.join(runner, transport=transport)
    chosen = {"cuda": build.emulated(), "native": build.native_for_this_cpu()}
    for each in chosen.values():
        each.build(print)
        each.load()
    place = _placer()
    for name, (workers, words) in json.loads((folder / "jobs.json").read_text()).items():
        comm = on_gpus(workers, internals.parse(words, runner).system.table_device)
        with (
            mock.patch("densedemo.comm.backends.join", return_value=comm),
            mock.patch.object(sharded, "choose_kernels", kernels),
            mock.patch.object(sharded, "choose_for_gpus", return_value=kernels("cuda")),
            mock.patch.object(base, "ThreadPoolExecutor", Threads),
            tf.device("/device:CPU:1"),
        ):
            step, batch = internals.step_function(internals.prepare(words, runner))
        (own := folder / str(comm.process_index)).mkdir(exist_ok=True)
        _place(place, step, batch, comm.devices.count, own)
        (own / "placed.tsv").replace(folder / f"{name}.tsv")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
