"""Both cores under the address, undefined-behaviour and thread sanitizers.

`make test` runs a quick part of the conformance suite, and `make test-sanitizers` all of it.
"""

import shutil

import pytest

from densedemo.kernels import compilers
from tests.kernels.builds import cached_build
from tests.support.processes import python, require, run
from tests.support.tiers import case
from tools.gpu_check import cases

CORES = {"native": compilers.NATIVE_CORE, "cuda": compilers.EMULATED_CORE}
SANITIZERS = {"address,undefined": "libasan.so", "thread": "libtsan.so"}


def compile_command(flags, sanitizer):
    require(shutil.which("g++"), "g++")
    return ["g++", *flags, f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-O1", "-g1"]


def sanitizer_variables(sanitizer):
    """Returns the environment in which Python can load a library that was built with this sanitizer."""
    runtimes = [SANITIZERS[sanitizer], "libstdc++.so"]
    paths = [run(["g++", f"-print-file-name={runtime}"]).stdout.strip() for runtime in runtimes]
    return {
        "LD_PRELOAD": " ".join(paths),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at its exit
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def run_sanitized(core, sanitizer, names):
    command = "-m", "tests.support.sanitized", core, *names
    return python(*command, check=False, timeout=3000, **sanitizer_variables(sanitizer))


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("core", "sanitizer", "cost"),
    [
        pytest.param("cuda", "address,undefined", "QUICK", marks=pytest.mark.slow),
        *(case(core, name, "FULL", release=True) for core in CORES for name in SANITIZERS),
    ],
)
def test_the_sanitizers_find_nothing(core, sanitizer, cost):
    names = cases.names(cases.Cost[cost])
    library = cached_build(f"sanitized-{core}", compile_command(CORES[core], sanitizer))
    done = run_sanitized(library, sanitizer, names)
    assert done.returncode == 0, done.stdout[-6000:]
    assert done.stdout.count("passed ") == len(names)


@pytest.mark.release
@pytest.mark.parametrize(
    ("sanitizer", "file", "sound", "faulty", "case", "report"),
    [
        ("thread", "pairwise_dots.cuh", "__syncthreads();", "", "pairwise_dots", "data race"),
        (
            "address,undefined",
            "sums.cuh",
            "Scratch<uint32_t>(count_ + 1)",
            "Scratch<uint32_t>(count_)",
            "extreme_keys",
            "heap-buffer-overflow",
        ),
    ],
)
def test_they_find_a_planted_fault(tmp_path, sanitizer, file, sound, faulty, case, report):
    path = shutil.copytree(compilers.SOURCES, tmp_path / "csrc") / "cuda" / file
    head, found, tail = path.read_text().rpartition(sound)
    assert found
    path.write_text(head + faulty + tail)
    flags = [flag.replace(str(compilers.SOURCES), str(tmp_path / "csrc")) for flag in CORES["cuda"]]
    run([*compile_command(flags, sanitizer), "-o", tmp_path / "core.so"], timeout=400)
    done = run_sanitized(tmp_path / "core.so", sanitizer, [case])
    assert done.returncode and report in done.stdout, done.stdout[-6000:]
