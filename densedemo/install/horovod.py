"""Builds and installs Horovod against the TensorFlow of this environment.

Horovod 0.28.1 is published as source and does not compile against current TensorFlow without the
changes in `horovod_edits`.
"""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from filelock import FileLock

from densedemo.errors import DenseDemoError
from densedemo.files import cache_dir, scratch_folder
from densedemo.install import cuda
from densedemo.install.horovod_edits import EDITS
from densedemo.runtime.host import nvml
from densedemo.runtime.host.machine import tensorflow_version, usable_cores

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
MPI_PACKAGES = "openmpi-bin libopenmpi-dev"
_TOOLS = {"cmake": "cmake", "make": "make", "c++": "g++", "mpicxx": MPI_PACKAGES}
_PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
# Of the many variables that steer Horovod's build, a user's are passed on only if they are these.
_PASSED_ON = ("HOROVOD_BUILD_ARCH_FLAGS", "HOROVOD_CMAKE")
_PASSED_ON_WITH_NCCL = ("HOROVOD_BUILD_CUDA_CC_LIST", "HOROVOD_NVTX_INCLUDE")
# These are not passed on, but `cuda` reads them when it looks for the toolkit and NCCL.
_LOCATIONS = ("HOROVOD_CUDA_HOME", "HOROVOD_NCCL_HOME", "HOROVOD_NCCL_INCLUDE", "HOROVOD_NCCL_LIB")
_GPU_OPS = ("HorovodAllgather", "HorovodAllreduce", "HorovodAlltoall")
# Only TensorFlow's C API lists an op's kernels in public. It gives a TF_Buffer with a serialised
# KernelList, in which the bytes sought are a KernelDef's device_type.
_CHECK = r"""
import ctypes, sys, horovod.tensorflow, tensorflow as tf
for op in sys.argv[1:]:
    api = ctypes.CDLL(tf.sysconfig.get_lib() + "/libtensorflow_cc.so.2")
    api.TF_NewStatus.restype = ctypes.c_void_p
    api.TF_GetRegisteredKernelsForOp.restype = ctypes.POINTER(ctypes.c_size_t)
    kernels = api.TF_GetRegisteredKernelsForOp(op.encode(), ctypes.c_void_p(api.TF_NewStatus()))
    if b"\x12\x03GPU" not in ctypes.string_at(*kernels[:2]):
        sys.exit(f"{op} has no GPU kernel")
"""


def install(gpu: str, source: Path | None) -> None:
    """Builds Horovod unless the cache has it, and installs it.

    `gpu` is "auto", "nccl" or "none". Without the archive `source`, pip fetches the source.
    """
    if source:
        _check_source(source)
    _check_tools()
    settings = build_settings(gpu)
    _note_ignored_variables(settings)
    try:
        wheel = cached_wheel(source, settings)
    except DenseDemoError as error:
        if not _has_nccl(settings):
            raise
        settings = _without_nccl(gpu, f"{error}\n")
        wheel = cached_wheel(source, settings)
    _call([*_PIP, "install", "--force-reinstall", "--no-deps", str(wheel)], "install Horovod")
    _call([*_PIP, "install", str(wheel)], "install Horovod's dependencies")
    _check_import(settings)
    collectives = "NCCL, MPI and Gloo" if _has_nccl(settings) else "MPI and Gloo"
    print(f"Installed Horovod {VERSION} with {collectives} from {wheel}")


def build_settings(gpu: str) -> dict[str, str]:
    """Returns the environment variables that choose what Horovod builds.

    Where NCCL collectives cannot be built, "auto" says why and does without, and "nccl" raises.
    """
    settings = {f"HOROVOD_WITH_{part}": "1" for part in ("TENSORFLOW", "MPI", "GLOO")}
    settings |= {f"HOROVOD_WITHOUT_{part}": "1" for part in ("PYTORCH", "MXNET")}
    settings |= _from_environment(_PASSED_ON)
    if gpu == "none" or (gpu == "auto" and not nvml.gpus()):
        return settings
    try:
        return settings | _nccl_settings()
    except DenseDemoError as error:
        return _without_nccl(gpu, f"{error} ")


def _without_nccl(gpu: str, cause: str) -> dict[str, str]:
    """Warns and returns the settings that "auto" falls back on. Raises if NCCL was asked for."""
    if gpu == "nccl":
        raise DenseDemoError(
            f"Horovod cannot be built with NCCL: {cause}To do without, and send GPU tensors "
            "through host memory, pass --gpu none."
        )
    print(
        f"Horovod will have no NCCL, and send GPU tensors through host memory: {cause}"
        "With that mended, run: densedemo install-horovod --gpu nccl",
        file=sys.stderr,
        flush=True,
    )
    return build_settings("none")


def _nccl_settings() -> dict[str, str]:
    toolkit = cuda.find_toolkit()
    nccl = cuda.find_nccl(toolkit)
    settings = {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_CUDA_HOME": str(toolkit.home),
        # Left to itself, Horovod asks the first nvcc on the path, which may be another one.
        "HOROVOD_BUILD_CUDA_CC_LIST": ",".join(map(str, toolkit.targets())),
        "HOROVOD_NCCL_INCLUDE": str(nccl.include),
        "HOROVOD_NCCL_LIB": str(nccl.lib),
        # Horovod prefers a static NCCL, which would be a second one beside TensorFlow's.
        "HOROVOD_NCCL_LINK": "SHARED",
        # Only the cache's key uses this, because a toolkit can be upgraded in place.
        "DENSEDEMO_TOOLKIT": str(toolkit),
    }
    settings |= toolkit.link_environment() | _from_environment(_PASSED_ON_WITH_NCCL)
    wanted = settings["HOROVOD_BUILD_CUDA_CC_LIST"]
    known = list(map(str, toolkit.capabilities))
    if not {capability.strip() for capability in wanted.split(",")} <= set(known):
        raise DenseDemoError(
            f"HOROVOD_BUILD_CUDA_CC_LIST is {wanted}, but {toolkit} compiles for "
            f"{','.join(known)}. Choose among those, or unset it."
        )
    return settings


def _from_environment(names: tuple[str, ...]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def _has_nccl(settings: dict[str, str]) -> bool:
    return "HOROVOD_GPU_OPERATIONS" in settings


def _steers_build(name: str) -> bool:
    # With CCL_ROOT, which Intel's setvars.sh exports, Horovod builds for oneCCL unasked.
    return name.startswith("HOROVOD_") or name == "CCL_ROOT"


def _note_ignored_variables(settings: dict[str, str]) -> None:
    heeded = (*_PASSED_ON, *_PASSED_ON_WITH_NCCL, *_LOCATIONS)
    ignored = [
        name
        for name, value in sorted(os.environ.items())
        if _steers_build(name) and name not in heeded and value != settings.get(name)
    ]
    if ignored:
        print(f"The build ignores {', '.join(ignored)}; --gpu chooses what it has.", flush=True)


def _environment(settings: dict[str, str]) -> dict[str, str]:
    # CMake 4 refuses the old minimum version that Horovod's copy of Gloo declares.
    defaults = {"MAKEFLAGS": f"-j{usable_cores()}", "CMAKE_POLICY_VERSION_MINIMUM": "3.5"}
    return defaults | {k: v for k, v in os.environ.items() if not _steers_build(k)} | settings


def _check_source(archive: Path) -> None:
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
    """Returns a name that changes with everything that a built wheel is tied to."""
    mpi = subprocess.run(["mpicxx", "-show"], capture_output=True, text=True, check=False).stdout
    facts = [SHA256, EDITS, sys.implementation.cache_tag, platform.machine(), mpi, settings]
    return f"tf{tensorflow_version()}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}"


def cached_wheel(archive: Path | None, settings: dict[str, str]) -> Path:
    """Returns the wheel for these settings. Of several processes that lack it, one builds it."""
    folder = cache_dir("horovod") / _build_id(settings)
    with FileLock(f"{folder}.lock"):
        if not any(folder.glob("*.whl")):
            _build_wheel(archive, settings, folder)
    return next(folder.glob("*.whl"))


def _build_wheel(archive: Path | None, settings: dict[str, str], folder: Path) -> None:
    """Leaves a wheel in `folder` only if it imports, so a bad one never replaces a good one."""
    print(f"Building Horovod {VERSION}; this takes a few minutes, once.", flush=True)
    if _has_nccl(settings):
        print(f"With {settings['DENSEDEMO_TOOLKIT']}", flush=True)
        print(f"With NCCL in {settings['HOROVOD_NCCL_LIB']}", flush=True)
    needs = ["setuptools", "wheel", "packaging", "cloudpickle", "psutil", "pyyaml"]
    _call([*_PIP, "install", *needs], "install Horovod's build tools")
    environment = _environment(settings)
    with scratch_folder(folder.parent) as work:
        with tarfile.open(archive or _download(work, environment)) as tar:
            tar.extractall(work, filter="data")
        tree = work / f"horovod-{VERSION}"
        for edit in EDITS:
            edit.apply(tree)
        build = ["wheel", "--no-deps", "--no-build-isolation", "-w", str(work / "out"), str(tree)]
        _call([*_PIP, *build], "build Horovod", environment)
        with zipfile.ZipFile(next((work / "out").glob("*.whl"))) as wheel:
            wheel.extractall(work / "unpacked")
        _check_import(settings, work / "unpacked")
        (work / "out").replace(folder)


def _check_import(settings: dict[str, str], unpacked: Path | None = None) -> None:
    """Imports the installed Horovod, or an unpacked wheel. That resolves every symbol at once."""
    environment = dict(os.environ)
    if unpacked:
        folders = [str(unpacked), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    ops = _GPU_OPS if _has_nccl(settings) else ()
    _call([sys.executable, "-P", "-c", _CHECK, *ops], "import the new Horovod", environment)


def _download(work: Path, environment: dict[str, str]) -> Path:
    """Fetches the source through pip, which checks the hash before it runs any of it."""
    wanted = work / "requirements.txt"
    wanted.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    fetch = ["download", "--no-deps", "--no-build-isolation", "-r", str(wanted), "-d", str(work)]
    _call([*_PIP, *fetch], "fetch Horovod's source", environment)
    return work / f"horovod-{VERSION}.tar.gz"


def _call(command: list[str], what: str, env: dict[str, str] | None = None) -> None:
    """Runs a command. If it fails, the error says that we could not do `what`, with the likely cause."""
    done = subprocess.run(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    if done.returncode:
        lines = done.stdout.splitlines()
        # A compiler's error is far above the end, which is the traceback of Horovod's setup.py.
        causes = [x for x in lines[:-40] if re.search(r": (fatal )?error\b|CMake Error", x)][:10]
        shown = "\n".join([*causes, "...", *lines[-40:]] if causes else lines[-40:])
        raise DenseDemoError(f"could not {what}. From its output:\n{shown}")
