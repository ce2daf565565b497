"""Runs the CUDA ops against known answers before a machine first trains on them.

It takes a process of its own, since a faulty kernel can crash one, or spoil its GPU context for good.
A pass is noted in the cache, for these libraries, this model of GPU and this driver.
"""

import hashlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

import tensorflow as tf
from filelock import FileLock

from densedemo.arrays import Nest
from densedemo.errors import DenseDemoError
from densedemo.kernels import build, compilers
from densedemo.kernels.conformance.cases import SELF_CHECK
from densedemo.kernels.conformance.inputs import Draw
from densedemo.kernels.conformance.subject import Subject
from densedemo.kernels.interface import Kernels
from densedemo.runtime import ptx
from densedemo.runtime.host import nvml

_SECONDS = 240
_FAILED = "self-check failed: "


def require(kernels: build.KernelSet, gpus: Sequence[int], announce: Callable[[str], None]) -> None:
    """Raises unless a built set passes on each model among these GPUs, or without GPUs on the host."""
    devices = tf.config.list_physical_devices("GPU")
    details = tf.config.experimental.get_device_details
    models = {details(devices[gpu]).get("device_name"): gpu for gpu in gpus} or {"host": -1}
    libraries = [kernels.core.path, *(library.path for library in kernels.ops)]
    for model, gpu in models.items():
        facts = [
            [(path.name, path.stat().st_size) for path in libraries],
            model,
            nvml.driver_version(),
            compilers.driver_cuda(),
        ]
        name = f"checked-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
        note = kernels.core.path.with_name(name)
        if note.exists():
            continue
        writable = os.access(note.parent, os.W_OK)  # otherwise every start checks again
        with FileLock(f"{note}.lock") if writable else nullcontext():
            if not note.exists():
                announce(f"Checking the {kernels.name} kernels against known answers.")
                is_slow = gpu >= 0 and ptx.without_binaries([gpu])
                seconds = _SECONDS + (ptx.COMPILE_SECONDS if is_slow else 0)
                _run([kernels.name, str(gpu), *map(str, libraries)], seconds)
                if writable:
                    note.write_text(f"{facts}\n")


def subject_of(kernels: Kernels, device: str) -> Subject:
    """Returns a set of kernels that runs in TensorFlow, as the conformance suite takes it."""

    def as_graph(function: Callable[[], Nest]) -> Nest:
        return tf.function(function, autograph=False)()

    return Subject(
        kernels, tf.identity, lambda tensor: tensor.numpy(), tf.Variable, device, as_graph
    )


def _run(arguments: list[str], seconds: float) -> None:
    root = str(Path(__file__).parents[2])
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")])),
        "PYTHONOPTIMIZE": "",  # the suite's checks are assertions
    }
    command = [sys.executable, "-m", __name__, *arguments]
    try:
        done = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise DenseDemoError(f"their self-check did not end in {seconds} seconds") from error
    if done.returncode:
        reason = done.stdout.partition(_FAILED)[2].strip()
        raise DenseDemoError(f"their self-check failed: {reason or _crash(done, arguments[2])}")


def _crash(done: subprocess.CompletedProcess[str], core: str) -> str:
    """Describes how the check's process ended, where it gave no reason itself."""
    if done.returncode < 0:
        name = signal.Signals(-done.returncode).name
        return f"it was ended by {name}; if {core} is damaged, delete it"
    last = done.stderr.strip().rpartition("\n")[2]
    return f"it ended with status {done.returncode} ({last})"


def main(name: str, gpu: str, core: str, *ops: str) -> None:
    """Runs the cases in the check's own process. A `gpu` of -1 stands for the host."""
    chosen = [tf.config.list_physical_devices("GPU")[int(gpu)]] if int(gpu) >= 0 else []
    tf.config.set_visible_devices(chosen, "GPU")
    for each in chosen:
        tf.config.experimental.set_memory_growth(each, True)
    device = "/device:GPU:0" if name == "cuda" else "/device:CPU:0"
    stage = "loading"
    try:
        subject = subject_of(build.load(name, Path(core), list(map(Path, ops))), device)
        with tf.device(device):
            for case in SELF_CHECK:
                stage = case.__name__
                case(subject, Draw(seed=0))
    except Exception as error:
        print(f"{_FAILED}{stage}: {' '.join(str(error).split())[:300]}", flush=True)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
