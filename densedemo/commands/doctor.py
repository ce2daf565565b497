"""Report what is installed, which runners will work, and how to mend each lack."""

import argparse
import json
import platform
import shutil
from dataclasses import dataclass

import numpy as np

from densedemo import __version__, console
from densedemo.comm import backends
from densedemo.errors import DenseDemoError, SharedError
from densedemo.install.horovod import MPI_PACKAGES
from densedemo.kernels import compilers
from densedemo.runtime import exits, loading, watchdog
from densedemo.runtime.host import machine, nvml
from densedemo.runtime.host.compiler import cxx
from densedemo.runtime.host.cuda_toolkits import output_of
from densedemo.runtime.launch import Launch
from densedemo.runtime.settings import Settings

_COMPARED = ("keras", "numpy", "mpi4py", "horovod")
_TEST_BYTES = 1 << 20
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
    works: bool
    text: str
    cure: str = ""
    stops_gpu_jobs: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Under a launcher it also checks that all workers meet and have the same versions."
    )
    add = parser.add_argument
    add("--device", choices=["auto", "cpu", "gpu"], default="auto", help="for the workers' meeting")
    add("--timeout", type=console.positive_float, default=120.0, help="seconds to wait for workers")


def run(args: argparse.Namespace) -> None:
    launch = Launch.detect()
    if launch.size == 1:
        if not _report()["TensorFlow"].works:
            raise DenseDemoError("nothing can train until TensorFlow imports.")
        return
    with exits.ending_the_job():
        watchdog.start(max(args.timeout, 5), "set-up", watchdog.Pace.LONG)
        # TensorFlow's own transport, so that its ports are tried as well as MPI's.
        comm = backends.join(Settings(device=args.device, transport="tensorflow"))
        with watchdog.phase("exchanging test messages", watchdog.Pace.BRIEF):
            message = np.full(_TEST_BYTES, comm.process_index % 256, np.uint8)
            received = comm.gather_arrays(message)
            intact = all((part == rank % 256).all() for rank, part in enumerate(received))
            workers = comm.gather(lambda: [platform.node(), intact, _versions()])
        comm.collectively(lambda: _report() if comm.is_first else None)
        if bad := [rank for rank, (_, intact, _) in enumerate(workers) if not intact]:
            raise SharedError(f"worker {bad[0]} received damaged messages. Check its network.")
        for rank, (host, _, versions) in enumerate(workers):
            for name, wanted in workers[0][2].items():
                if versions.get(name) != wanted:
                    raise SharedError(
                        f"worker {rank} on {host} has {name} {versions.get(name)}, and worker 0 has "
                        f"{wanted}. Install the same on every host."
                    )
        if comm.is_first:
            hosts = ", ".join(dict.fromkeys(host for host, _, _ in workers))
            print(
                f"All {len(workers)} workers reach each other ({comm.name}; on {hosts}) and have "
                "the same versions."
            )


def _versions() -> dict[str, str | None]:
    own = {
        "densedemo": __version__,
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "tensorflow": machine.tensorflow_version(),
    }
    return own | {name: machine.package_version(name) for name in _COMPARED}


def _report() -> dict[str, Finding]:
    found = _examine()
    trains, mpi = found["TensorFlow"].works, found["MPI"].works and found["mpi4py"].works
    over_mpi = "yes" if mpi else "as one worker or from TF_CONFIG; several under mpiexec need MPI"
    horovod, sok = found["Horovod"].works, found["SOK"].works
    runners = {
        "run_sok_mirrored": "yes",
        "run_sok_mpi": over_mpi,
        "run_tf": over_mpi,
        "run_sok_horovod": "yes" if horovod else "no: it needs Horovod",
        "  --engine nvidia": "yes" if horovod and sok else "no: it needs Horovod and SOK",
    }
    lines = [f"densedemo {__version__}, Python {platform.python_version()}, {machine.cpu_name()}"]
    for name, finding in found.items():
        lines.append(f"  {'ok' if finding.works else '--'}  {name:<12}{finding.text}")
        lines += [f"{'':18}mend: {finding.cure}"] if finding.cure and not finding.works else []
    if any(finding.stops_gpu_jobs for finding in found.values()):
        for name, text in runners.items():
            if name.startswith("run_sok") and not text.startswith("no"):
                runners[name] = f"{text}, but only with --kernels portable or --device cpu"
    lines.append("Runners")
    lines += [f"  {name:<19}{text if trains else 'no'}" for name, text in runners.items()]
    print("\n".join(lines), flush=True)
    return found


def _examine() -> dict[str, Finding]:
    found = {"TensorFlow": _import("tensorflow", "pip install tensorflow", _TENSORFLOW_FACTS)}
    if found["TensorFlow"].works:
        version, keras, gpus = json.loads(found["TensorFlow"].text)
        found["TensorFlow"] = Finding(True, f"{version} with Keras {keras}")
        loading.load_tensorflow(verbose=False)
        found |= {"GPUs": _gpus(gpus), **_binaries(gpus), **_kernels(gpus)}
    mpiexec = output_of("mpiexec", "--version").strip().partition("\n")[0]
    nsys = shutil.which("nsys")
    get_cupy = "pip install cupy-cuda12x    # only for gen-data --device gpu"
    get_sok = "pip install --no-build-isolation merlin-sok    # needs CUDA; see docs/from-sok.md"
    get_nsys = "make nsys    # or install NVIDIA's Nsight Systems"
    return found | {
        "MPI": Finding(bool(mpiexec), mpiexec or "no working mpiexec", _INSTALL_MPI),
        "mpi4py": _import("mpi4py", f"{_INSTALL_MPI} && pip install mpi4py", _MPI4PY_VERSION),
        "Horovod": _import("horovod.tensorflow", "densedemo install-horovod", _HOROVOD_VERSION),
        "CuPy": _import("cupy", get_cupy, _CUPY_VERSION),
        "SOK": _import("sparse_operation_kit", get_sok),
        "nsys": Finding(bool(nsys), nsys or "not found", get_nsys),
    }


def _import(module: str, cure: str, report: str = "module.__version__") -> Finding:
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
    return {"compiler": compiler, "kernels": kernels, "nvcc": nvcc, "CUDA ops": _cuda(gpus, nvcc)}


def _binaries(gpus: int) -> dict[str, Finding]:
    """A finding only where TensorFlow has none for a GPU. The self-check then takes long, so say so now."""
    from densedemo.runtime import ptx

    if not (lacking := ptx.without_binaries(range(gpus))):
        return {}
    console.warn(f"{ptx.describe(lacking[0])}.")
    text = "none for this GPU: a first run is slow, and later ones need the driver's cache"
    return {"TF binaries": Finding(False, text, ptx.CURE)}


def _nvcc(gpus: int) -> Finding:
    """The error's own words name the cure, as they do in a job."""
    from densedemo.runtime import ptx

    try:
        toolkit = compilers.choose_toolkit(ptx.capabilities(range(gpus)), compilers.driver_cuda())
        return Finding(True, str(toolkit))
    except DenseDemoError as error:
        return Finding(False, str(error))


def _cuda(gpus: int, nvcc: Finding) -> Finding:
    """On a machine with GPUs, a build that has not had its self-check gets it now."""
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
