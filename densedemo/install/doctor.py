"""Examines this host: what is installed, which runners will work, and how to mend each lack.

TensorFlow is imported here only once it has been seen to import in another process.
"""

import json
import platform
import shutil
from dataclasses import dataclass

from densedemo import __version__, console
from densedemo.errors import DenseDemoError
from densedemo.install.horovod import MPI_PACKAGES
from densedemo.kernels import compilers
from densedemo.runtime import loading, watchdog
from densedemo.runtime.host import machine, nvml
from densedemo.runtime.host.compiler import cxx
from densedemo.runtime.host.cuda_toolkits import output_of

_INSTALL_MPI = f"sudo apt-get install {MPI_PACKAGES}"
# Expressions that `machine.try_import` evaluates once it has imported a library as `module`.
_TENSORFLOW_FACTS = """__import__('json').dumps(
    [module.__version__, module.keras.__version__, len(module.config.list_physical_devices('GPU'))])"""
_MPI4PY_VERSION = """module.rc(initialize=False) or module.__version__ + ', on '
    + __import__('mpi4py.MPI').MPI.Get_library_version().splitlines()[0].split(',')[0]"""
_HOROVOD_VERSION = """sys.modules['horovod'].__version__ + ', with '
    + ', '.join(part for part in ('mpi', 'gloo', 'nccl') if getattr(module, part + '_built')())"""
_CUPY_VERSION = "f'{module.__version__}, {module.cuda.runtime.getDeviceCount()} GPUs'"


@dataclass(frozen=True)
class Finding:
    """Whether one part of the set-up works, what is known of it, and the command that mends it."""

    works: bool
    text: str
    cure: str = ""
    stops_gpu_jobs: bool = False


def print_report() -> bool:
    """Prints the findings and the runners that will work, and returns whether anything can train."""
    findings = _examine()
    lines = [f"densedemo {__version__}, Python {platform.python_version()}, {machine.cpu_name()}"]
    for name, finding in findings.items():
        lines.append(f"  {'ok' if finding.works else '--'}  {name:<12}{finding.text}")
        if finding.cure and not finding.works:
            lines.append(f"{'':18}mend: {finding.cure}")
    lines.append("Runners")
    lines += [f"  {name:<19}{verdict}" for name, verdict in _runners(findings).items()]
    print("\n".join(lines), flush=True)
    return findings["TensorFlow"].works


def _runners(findings: dict[str, Finding]) -> dict[str, str]:
    """Returns whether each runner will work, in words."""
    works = {name for name, finding in findings.items() if finding.works}
    over_mpi = "as one worker or from TF_CONFIG; several under mpiexec need MPI"
    if {"MPI", "mpi4py"} <= works:
        over_mpi = "yes"
    proviso = ""
    if any(finding.stops_gpu_jobs for finding in findings.values()):
        proviso = ", but only with --kernels portable or --device cpu"
    verdicts = {
        "run_sok_mirrored": f"yes{proviso}",
        "run_sok_mpi": f"{over_mpi}{proviso}",
        "run_tf": over_mpi,
        "run_sok_horovod": f"yes{proviso}" if "Horovod" in works else "no: it needs Horovod",
        "  --engine nvidia": "yes"
        if {"Horovod", "SOK"} <= works
        else "no: it needs Horovod and SOK",
    }
    return verdicts if "TensorFlow" in works else dict.fromkeys(verdicts, "no")


def _examine() -> dict[str, Finding]:
    findings = {
        "TensorFlow": _try_import("tensorflow", "pip install tensorflow", _TENSORFLOW_FACTS)
    }
    if findings["TensorFlow"].works:
        version, keras, gpus = json.loads(findings["TensorFlow"].text)
        findings["TensorFlow"] = Finding(True, f"{version} with Keras {keras}")
        loading.load_tensorflow(verbose=False)
        findings |= {"GPUs": _gpus(gpus), **_tensorflow_binaries(gpus), **_kernels(gpus)}
    mpiexec = output_of("mpiexec", "--version").strip().partition("\n")[0]
    nsys = shutil.which("nsys")
    get_cupy = "pip install cupy-cuda12x    # only for gen-data --device gpu"
    get_sok = "pip install --no-build-isolation merlin-sok    # needs CUDA; see docs/from-sok.md"
    get_nsys = "make nsys    # or install NVIDIA's Nsight Systems"
    return findings | {
        "MPI": Finding(bool(mpiexec), mpiexec or "no working mpiexec", _INSTALL_MPI),
        "mpi4py": _try_import("mpi4py", f"{_INSTALL_MPI} && pip install mpi4py", _MPI4PY_VERSION),
        "Horovod": _try_import("horovod.tensorflow", "densedemo install-horovod", _HOROVOD_VERSION),
        "CuPy": _try_import("cupy", get_cupy, _CUPY_VERSION),
        "SOK": _try_import("sparse_operation_kit", get_sok),
        "nsys": Finding(bool(nsys), nsys or "not found", get_nsys),
    }


def _try_import(module: str, cure: str, report: str = "module.__version__") -> Finding:
    watchdog.progressed()
    return Finding(*machine.try_import(module, report), cure)


def _gpus(usable: int) -> Finding:
    if usable:
        return Finding(True, f"{usable} usable")
    if listed := len(nvml.gpus()):
        cure = "pip install 'tensorflow[and-cuda]'    # and see CUDA_VISIBLE_DEVICES"
        return Finding(False, f"the driver lists {listed}, and TensorFlow can use none", cure)
    return Finding(False, "none: training uses the CPU")


def _kernels(gpus: int) -> dict[str, Finding]:
    from densedemo.kernels import build

    try:
        compiler = Finding(True, str(shutil.which(cxx()[0])))
    except DenseDemoError as error:
        compiler = Finding(False, str(error), "sudo apt-get install g++")
    later = "they compile on first use" if compiler.works else "CPUs run the slower portable ones"
    try:
        native = build.native_for_this_cpu()
        if built := native.is_built():
            native.load()
        text = str(native.core.path) if built else f"not built; {later}"
        kernels = Finding(built, text, "densedemo build-kernels")
    except DenseDemoError as error:
        kernels = Finding(False, str(error), "densedemo build-kernels")
    nvcc = _nvcc(gpus)
    return {
        "compiler": compiler,
        "kernels": kernels,
        "nvcc": nvcc,
        "CUDA ops": _cuda_kernels(gpus, nvcc),
    }


def _tensorflow_binaries(gpus: int) -> dict[str, Finding]:
    """Returns a finding only if TensorFlow lacks binaries for a GPU. It warns, as the rest is then slow."""
    from densedemo.runtime import ptx

    if not (lacking := ptx.without_binaries(range(gpus))):
        return {}
    console.warn(f"{ptx.describe(lacking[0])}.")
    text = "none for this GPU: a first run is slow, and later ones need the driver's cache"
    return {"TF binaries": Finding(False, text, ptx.CURE)}


def _nvcc(gpus: int) -> Finding:
    """Looks for an nvcc as a job does. If there is none, the error's own words name the cure."""
    from densedemo.runtime import ptx

    try:
        toolkit = compilers.choose_toolkit(ptx.capabilities(range(gpus)), compilers.driver_cuda())
        return Finding(True, str(toolkit))
    except DenseDemoError as error:
        return Finding(False, str(error))


def _cuda_kernels(gpus: int, nvcc: Finding) -> Finding:
    """Looks for the CUDA kernels. With GPUs, a build that has not had its self-check gets it now."""
    from densedemo.kernels import build, self_check

    cure = "densedemo build-kernels --cuda"
    try:
        if not gpus:
            kernels = build.cuda_for(compilers.COMMON_GPUS, compilers.driver_cuda())
            if not kernels.is_built():
                return Finding(False, "not built; only GPUs need them", cure)
            return Finding(True, f"{kernels.core.path}; not checked, for want of a GPU")
        kernels = build.cuda_for_gpus(range(gpus))
        if not kernels.is_built():
            return Finding(False, "not built; they compile on first use", cure)
        self_check.require(kernels, range(gpus), lambda _: watchdog.progressed())
    except DenseDemoError as error:
        cause = "see nvcc above" if nvcc.text in str(error) else error
        return Finding(False, f"a job on GPUs would stop: {cause}", stops_gpu_jobs=bool(gpus))
    return Finding(True, f"{kernels.core.path}; they pass their self-check")
