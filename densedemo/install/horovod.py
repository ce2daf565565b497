"""Build and install Horovod against the TensorFlow of this environment.

Horovod 0.28.1 is published as source and does not compile against current TensorFlow. It does
without `xla_mpi_ops.cc`, which only serves Horovod ops inside XLA; densedemo has none there.
"""

import argparse
import ctypes.util
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

from densedemo.cache import cache_dir
from densedemo.errors import DenseDemoError
from densedemo.machine import nvidia_gpu_count, tensorflow_version, usable_cores

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
MPI_PACKAGES = "openmpi-bin libopenmpi-dev"
_XLA_SOURCE = "xla_mpi_ops.cc"
_TOOLS = {"cmake": "cmake", "make": "make", "c++": "g++", "mpicxx": MPI_PACKAGES}
_PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu",
        choices=["auto", "nccl", "none"],
        default="auto",
        help="build NCCL collectives; auto does so where there is an NVIDIA GPU",
    )
    parser.add_argument("--source", type=Path, help=f"horovod-{VERSION}.tar.gz, if already fetched")


def run(args: argparse.Namespace) -> None:
    if args.source:
        check_source(args.source)
    _check_tools()
    settings = build_settings(args.gpu)
    folder = cache_dir("horovod") / _build_id(settings)
    with FileLock(f"{folder}.lock"):
        if not any(folder.glob("*.whl")):
            _build_wheel(args.source, settings, folder)
    wheel = next(folder.glob("*.whl"))
    _call([*_PIP, "install", "--force-reinstall", "--no-deps", str(wheel)], "install Horovod")
    _call([*_PIP, "install", str(wheel)], "install Horovod's dependencies")
    _call([sys.executable, "-c", "import horovod.tensorflow"], "import the new Horovod")
    collectives = "NCCL, MPI and Gloo" if "HOROVOD_GPU_OPERATIONS" in settings else "MPI and Gloo"
    print(f"Installed Horovod {VERSION} with {collectives} from {wheel}")


def build_settings(gpu: str) -> dict[str, str]:
    """The environment variables that choose what Horovod builds."""
    settings = {f"HOROVOD_WITH_{part}": "1" for part in ("TENSORFLOW", "MPI", "GLOO")}
    settings |= {f"HOROVOD_WITHOUT_{part}": "1" for part in ("PYTORCH", "MXNET")}
    if gpu == "none" or (gpu == "auto" and not nvidia_gpu_count()):
        return settings
    cuda_home = os.environ.get("HOROVOD_CUDA_HOME", "/usr/local/cuda")
    has_nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=f"{cuda_home}/bin")
    has_nccl = ctypes.util.find_library("nccl") or any(
        os.environ.get(name) for name in ("HOROVOD_NCCL_HOME", "HOROVOD_NCCL_LIB")
    )
    if not (has_nvcc and has_nccl):
        lack = "NCCL (libnccl-dev, or set HOROVOD_NCCL_HOME)" if has_nvcc else "the CUDA toolkit"
        raise DenseDemoError(
            f"Horovod's GPU collectives need {lack}, which was not found. Install it, or pass "
            "--gpu none to send GPU tensors through host memory."
        )
    return settings | {"HOROVOD_GPU_OPERATIONS": "NCCL"}


def check_source(archive: Path) -> None:
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    if digest != SHA256:
        raise DenseDemoError(
            f"{archive} is not the source of Horovod {VERSION}: its SHA-256 is {digest}, not "
            f"{SHA256}. Fetch it again, or leave out --source."
        )


def _check_tools() -> None:
    missing = [tool for tool in _TOOLS if not shutil.which(tool)]
    if missing:
        raise DenseDemoError(
            f"building Horovod needs {', '.join(missing)}. On Debian or Ubuntu: "
            f"sudo apt-get install {' '.join(_TOOLS[tool] for tool in missing)}"
        )


def _build_id(settings: dict[str, str]) -> str:
    """Names everything that a built wheel is tied to."""
    mpi = subprocess.run(["mpicxx", "-show"], capture_output=True, text=True, check=False).stdout
    user_settings = {k: v for k, v in os.environ.items() if k.startswith("HOROVOD_NCCL")}
    facts = [SHA256, sys.implementation.cache_tag, platform.machine(), mpi, settings, user_settings]
    return f"tf{tensorflow_version()}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}"


def _build_wheel(archive: Path | None, settings: dict[str, str], folder: Path) -> None:
    print(f"Building Horovod {VERSION}; this takes a few minutes, once.", flush=True)
    needs = ["setuptools", "wheel", "packaging", "cloudpickle", "psutil", "pyyaml"]
    _call([*_PIP, "install", *needs], "install Horovod's build tools")
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        work = Path(scratch)
        with tarfile.open(archive or _download(work)) as tar:
            tar.extractall(work, filter="data")
        tree = work / f"horovod-{VERSION}"
        recipe = tree / "horovod" / "tensorflow" / "CMakeLists.txt"
        lines = recipe.read_text().splitlines(keepends=True)
        recipe.write_text("".join(line for line in lines if _XLA_SOURCE not in line))
        # CMake 4 refuses the old minimum version that Horovod's copy of Gloo declares.
        defaults = {"MAKEFLAGS": f"-j{usable_cores()}", "CMAKE_POLICY_VERSION_MINIMUM": "3.5"}
        build = ["wheel", "--no-deps", "--no-build-isolation", "-w", str(work / "out"), str(tree)]
        _call([*_PIP, *build], "build Horovod", defaults | dict(os.environ) | settings)
        (work / "out").replace(folder)


def _download(work: Path) -> Path:
    """Fetches the source through pip, which checks the hash before it runs any of it."""
    wanted = work / "requirements.txt"
    wanted.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    fetch = ["download", "--no-deps", "--no-build-isolation", "-r", str(wanted), "-d", str(work)]
    _call([*_PIP, *fetch], "fetch Horovod's source")
    return work / f"horovod-{VERSION}.tar.gz"


def _call(command: list[str], what: str, env: dict[str, str] | None = None) -> None:
    done = subprocess.run(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    if done.returncode:
        tail = "\n".join(done.stdout.splitlines()[-40:])
        raise DenseDemoError(f"could not {what}. The last lines of output:\n{tail}")
