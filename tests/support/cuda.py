"""Helpers for the tests of nvcc, and of what follows from a GPU's compute capability."""

from densedemo.kernels import compilers
from tests.support.processes import run


def pretend_gpus(monkeypatch, *capabilities):
    """TensorFlow lists a GPU of each compute capability (80 for 8.0), though it can run on none."""
    import tensorflow as tf

    def details(capability):
        return {"device_name": f"sm_{capability}", "compute_capability": divmod(capability, 10)}

    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: list(capabilities))
    monkeypatch.setattr(tf.config.experimental, "get_device_details", details)


def compile_every_launch_bound(toolkit, folder):
    """What nvcc prints for a kernel of each bound, on every architecture that it knows.

    Only the macros at the top of grid.cuh are taken, since CUB's headers take seconds for each one.
    """
    header = (compilers.SOURCES / "cuda/runtime/grid.cuh").read_text()
    macros = header[header.index("#include <vector>") : header.index("namespace densedemo")]
    kernels = [f"DD_KERNEL_OF({n}) Kernel{n}(int* out) {{ *out = 1; }}\n" for n in range(1, 10)]
    source = folder / "bounds.cu"
    source.write_text(
        "constexpr int kBlock = 256;\n" + macros.partition("\n")[2] + "".join(kernels)
    )
    targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in toolkit.capabilities]
    flags = ["-fatbin", "-Wno-deprecated-gpu-targets", "-o", folder / "bounds.fatbin"]
    return run([toolkit.home / "bin/nvcc", *targets, *flags, source], timeout=300).stdout
