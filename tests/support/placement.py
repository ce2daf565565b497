"""Where TensorFlow would run the real training step on GPUs: `python -m tests.support.placement FOLDER`.

FOLDER/jobs.json maps names to [workers, flags], and each gets FOLDER/<name>.tsv. The step is traced on
logical CPUs with the emulated kernels, and then renamed to GPUs and the real ones.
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


def sent_to_host(ops):
    """The names of the ops whose results the host takes from a GPU, and so has to wait for."""
    return {
        name
        for op in ops.values()
        for (name, output), memory in zip(op.inputs, op.input_memory, strict=True)
        if (ops[name].output_memory[output], memory) == ("D", "H")
    }


def _placer():
    import tensorflow as tf

    from densedemo.embedding.kernels import build, compilers

    source = Path(__file__).with_name("placer.cc")
    flags = ["-O0", "-DNDEBUG", "-w", "-fPIC", "-shared", *tf.sysconfig.get_compile_flags()]
    command = [*compilers.cxx(), *flags, str(source), *tf.sysconfig.get_link_flags()]
    library = build.Library.of(
        "placer", "ops", [tf.__version__, source.read_text()], lambda: command
    )
    build.KernelSet("placer", library, []).build(print)
    place = ctypes.CDLL(str(library.path)).place
    place.restype = ctypes.c_char_p
    return place


def _as_gpu(device):
    return re.sub(r"CPU:([1-9])", lambda match: f"GPU:{int(match[1]) - 1}", device)


def _place(place, function, workers, folder):
    library = function.graph.as_graph_def().library
    library.function.append(function.function_def)
    for node in (node for each in library.function for node in each.node_def):
        node.device = _as_gpu(node.device)
        if node.op.startswith("DenseDemo") and node.attr["core"].s == b"cuda-emulated":
            node.attr["core"].s = b"cuda"
    (folder / "functions.pb").write_bytes(library.SerializeToString())
    # A batch comes from the host, and what was captured is where it was made.
    devices = ["CPU:0"] * (len(function.inputs) - len(function.captured_inputs))
    devices += [_as_gpu(t.device.rpartition("device:")[2]) for t in function.captured_inputs]
    name = function.function_def.signature.name
    error = place(bytes(folder), name.encode(), " ".join(devices).encode(), workers)
    assert not error, error.decode()


def main(folder):
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    logical = [tf.config.LogicalDeviceConfiguration() for _ in range(MOST_WORKERS + 1)]
    tf.config.set_logical_device_configuration(cpu, logical)

    from unittest import mock

    from densedemo.comm import base, mirrored
    from densedemo.embedding.engines import sharded
    from densedemo.embedding.kernels import build, compilers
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
        return chosen[choice].load() if choice in chosen else sharded.PortableKernels()

    chosen = {"cuda": build.emulated(), "native": build.native_for_this_cpu()}
    real = build.cuda_for(compilers.COMMON_GPUS, None)
    for each in (*chosen.values(), real):
        each.build(print)
    real.load()
    place = _placer()
    with (
        mock.patch.object(sharded, "choose_kernels", kernels),
        mock.patch.object(base, "ThreadPoolExecutor", Threads),
    ):
        for name, (workers, words) in json.loads((folder / "jobs.json").read_text()).items():
            flags = internals.parse(words)
            gpus = LogicalGpus(
                tuple(range(workers)), workers, 1, 1, None, flags.system.table_device
            )
            with tf.device("/device:CPU:1"):
                step = internals.step_function(mirrored.join(None, gpus, None), words)
            _place(place, step, workers, folder)
            (folder / "placed.tsv").rename(folder / f"{name}.tsv")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
