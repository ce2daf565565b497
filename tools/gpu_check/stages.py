"""One stage of the check: `python -m tools.gpu_check.stages STAGE gpu|host CORE [NAME...]`.

A stage prints its records as they come, so those before a crash are kept.
"""

import importlib
import json
import platform
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np

from densedemo.data.schema import Schema, positional_schema
from densedemo.data.sources.generator import Generator
from densedemo.kernels import compilers
from densedemo.runtime.host import machine
from densedemo.runtime.host.compiler import compile_library, cxx
from tools.gpu_check import array_kernels, attention, cases, workloads
from tools.gpu_check.ctypes_core import Core
from tools.gpu_check.report import Record, Timing

RECORD = "record: "  # starts each line that holds a record
CUDA_ERROR = "CUDA reports"  # starts the core's message for any error of the CUDA runtime


def _attempt(name: str, work: Callable[[], Timing | None]) -> Record:
    """Runs one case, and returns its record whether it passes or fails."""
    try:
        return Record(name, timing=work())
    except Exception:
        return Record(name, traceback.format_exc(limit=-3)[-1500:])


def describe_machine(xp: ModuleType, _core: Path, _names: list[str]) -> Iterator[Record]:
    facts = {
        "CPU": machine.cpu_name(),
        "Python": platform.python_version(),
        "NumPy": np.__version__,
    }
    if xp is not np:
        gpu = xp.cuda.runtime.getDeviceProperties(0)
        facts["GPU"] = f"{gpu['name'].decode()}, {gpu['totalGlobalMem'] / 2**30:.0f} GB"
        facts |= {"Driver": f"for CUDA {compilers.driver_cuda()}", "CuPy": xp.__version__}
    yield Record(facts=facts | {"PyTorch": str(machine.package_version("torch"))})


def build(xp: ModuleType, core: Path, _names: list[str]) -> Iterator[Record]:
    if xp is np:
        command = [*cxx(), *compilers.EMULATED_CORE]
    else:
        capability = int(xp.cuda.Device(0).compute_capability)
        toolkit = compilers.choose_toolkit([capability], compilers.driver_cuda())
        command = [*compilers.cuda_command(toolkit, [capability]), "-Xptxas=-v"]
        yield Record(facts={"nvcc": f"{toolkit}, for sm_{capability}"})
    log = core.with_suffix(".log")
    try:
        printed = compile_library(command, core, log)
    finally:
        print(log.read_text() if log.exists() else "")
    if spills := re.findall(r"(\d+) bytes spill stores", printed):
        yield Record(
            facts={"Kernels that spill": f"{sum(n != '0' for n in spills)} of {len(spills)}"}
        )


def conformance(xp: ModuleType, core: Path, names: list[str]) -> Iterator[Record]:
    library = Core(core, xp)
    subject = array_kernels.subject_of(library, "cuda")
    usual = [*cases.names(cases.Cost.FULL if xp is np else cases.Cost.HUGE), *attention.LAYERS]
    for name in names or usual:
        if name in attention.LAYERS:
            yield _attempt(name, partial(attention.check, library, name))
        else:
            yield _attempt(name, partial(cases.run, name, subject))


def generator(xp: ModuleType, _core: Path, _names: list[str]) -> Iterator[Record]:
    """Checks that `gen-data --device gpu` makes the bytes that the CPU does."""

    def compare(schema: Schema, distribution: str, labels: str) -> None:
        on_host, on_device = (Generator(schema, 1, distribution, labels, each) for each in (np, xp))
        pieces = [on_device.samples(*part) for part in ((0, 1000), (1000, 20_000))]
        for name, expected in on_host.samples(0, 20_000).items():
            joined = np.concatenate([piece[name] for piece in pieces])
            np.testing.assert_array_equal(joined, expected, name, strict=True)

    schema = positional_schema(3, 2, floats=13).with_ranges([(0, 10), (10, 10**6), (10**6, 2**40)])
    for settings in (("uniform", "learnable"), ("zipf", "learnable"), ("uniform", "random")):
        yield _attempt(", ".join(settings), partial(compare, schema, *settings))


def benchmark(xp: ModuleType, core: Path, names: list[str]) -> Iterator[Record]:
    from tools.gpu_check import timing

    library = Core(core, xp)
    yield Record(copy_bytes_per_second=timing.copy_bandwidth(library))
    for workload in workloads.named(names):
        sized = workload.for_the_emulator() if xp is np else workload
        yield _attempt(workload.name, partial(timing.measure, library, sized))
    users, length = (2, 9) if xp is np else (128, 200)
    for layer in () if names else attention.LAYERS:
        time = attention.milliseconds(library, layer, [length] * users, 50)
        yield Record(facts={f"{layer}, both passes, {users} × {length} × 50": f"{time:.2f} ms"})


def main(stage: str, where: str, core: str, *names: str) -> None:
    stages = {f.__name__: f for f in (build, conformance, generator, benchmark)}
    stages["machine"] = describe_machine
    xp = np if where == "host" else importlib.import_module("cupy")
    for record in stages[stage](xp, Path(core), list(names)):
        print(f"\n{RECORD}{json.dumps(asdict(record))}", flush=True)
        if CUDA_ERROR in record.error:
            raise SystemExit("The rest was not run, as such an error spoils the GPU's context.")


if __name__ == "__main__":
    main(*sys.argv[1:])
