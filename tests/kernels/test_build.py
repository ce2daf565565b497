"""Compiling, choosing and self-checking the kernels. None of it needs a GPU."""

import dataclasses
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from densedemo.embedding.sharded import sharded_engine
from densedemo.errors import DenseDemoError, SharedError
from densedemo.kernels import build, choice, compilers, self_check
from densedemo.kernels.rules import RULES
from densedemo.runtime import libraries, ptx
from densedemo.runtime.host import cuda_toolkits
from densedemo.runtime.host.compiler import cxx
from densedemo.tiers import Tiers
from tests.kernels.builds import cached_build
from tests.support import internals
from tests.support.cuda import compile_every_launch_bound, pretend_gpus
from tests.support.processes import python, require, run
from tests.support.tiers import case
from tools.gpu_check.ctypes_core import Core

WARNINGS = ["-Wall", "-Wextra", "-Werror"]
# A core with a fault in its update. Every other function comes from the sound core, which it is linked to.
FAULTY_CORE = """
#include <dlfcn.h>
#include <cstdlib>
#include "common/rules.h"

namespace densedemo {
Status dd_update(const Call* call, Shard* const* shards, const Optimizer* given, const Batch* batch,
                 const float* scale) {
  std::vector<float> settings(given->settings, given->settings + kSettings);
  FAULT;
  const std::vector<Optimizer> changed(batch->table_count, {given->rule, settings.data()});
  const auto sound = reinterpret_cast<decltype(&dd_update)>(dlsym(dlopen(SOUND, RTLD_NOW), "dd_update"));
  return sound(call, shards, changed.data(), batch, scale);
}
}
"""


@pytest.fixture
def toolkit():
    require(compilers.toolkits(), "nvcc")
    return compilers.choose_toolkit(compilers.COMMON_GPUS, None)


@pytest.mark.release
def test_nvcc_compiles_the_core_with_no_warning_and_no_spill(toolkit, tmp_path):
    strict = ["-Xptxas=-v", "-Werror=all-warnings", f"-Xcompiler={','.join(WARNINGS)}"]
    library = tmp_path / "core.so"
    printed = run(
        [*compilers.cuda_command(toolkit, compilers.COMMON_GPUS), *strict, "-o", library],
        timeout=500,
    ).stdout
    for target in compilers.COMMON_GPUS:
        assert len(re.findall(f"entry function '\\w*densedemo.* for 'sm_{target}'", printed)) > 40
    assert set(re.findall(r"(\d+) bytes spill", printed)) == {"0"}, printed
    # TensorFlow exports CUDA's functions too, of another version. The core must keep to its own.
    symbols = run(["nm", "--dynamic", "--just-symbols", library]).stdout.split()
    assert "dd_update" in symbols and not [name for name in symbols if "cuda" in name.lower()]
    with pytest.raises(ValueError, match="cannot use the memory of numpy"):
        Core(library, np)


@pytest.mark.slow
def test_kernels_fit_a_t4_have_no_float_atomic_and_move_16_bytes_at_a_time(toolkit):
    flags = ["-std=c++17", "-ptx", "-arch=sm_75", compilers.SOURCES / "cuda/core.cu"]
    code = cached_build("ptx", [toolkit.home / "bin/nvcc", *flags]).read_text()
    types = re.findall(r"\b(?:atom|red)\.[\w.]*\.([a-z]+)\d+\b", code)
    assert types and set(types) <= {"b", "s", "u"}
    kernels = code.split(".entry ")
    bounds = re.findall(r"\.maxntid (\d+).*\s+\.minnctapersm (\d+)", code)
    assert len(bounds) > 40
    assert max(int(threads) * int(blocks) for threads, blocks in bounds) == 1024  # a T4's limit
    movers = [k for k in kernels if re.match(r"\w*(CopyVectors|PoolVectors|StepRows|SumPieces)", k)]
    movers = [k for k in movers if not re.match(r"\w*Lb1E", k)]  # without those for 16-bit rows
    assert len(movers) == 5 + len(RULES)
    for kernel in movers:
        assert re.search(r"ld\.[\w.]*v4\.", kernel) and re.search(r"st\.[\w.]*v4\.", kernel)


@pytest.mark.release
def test_launch_bounds_fit_every_architecture(toolkit, tmp_path):
    assert compile_every_launch_bound(toolkit, tmp_path) == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    "part", ["native", *(case(part, release=True) for part in ("emulated", "cpu", "gpu"))]
)
def test_the_host_code_compiles_with_no_warning(part):
    cores = {"native": compilers.NATIVE_CORE, "emulated": compilers.EMULATED_CORE}
    if part in cores:
        assert cached_build(f"strict-{part}", [*cxx(), *cores[part], *WARNINGS]).stat().st_size
    else:  # optimising finds more, but TensorFlow's headers take long enough without it
        flags = libraries.ops_flags(compilers.SOURCES / f"ops/{part}.cc")
        assert run([*cxx(), *flags, *WARNINGS, "-fsyntax-only"]).stdout == ""


@pytest.mark.release
def test_build_kernels_needs_no_gpu_and_its_build_no_compiler_later(toolkit, cluster, monkeypatch):
    printed = python("-m", "densedemo", "build-kernels", "--cuda", timeout=550).stdout
    path = Path(re.findall(r"The cuda kernels are in (.*)", printed)[-1])
    assert path.name.startswith(f"cuda{toolkit.version[0]}-sm80-sm90")
    found = python("-m", "densedemo", "doctor").stdout
    assert re.search(rf"ok  nvcc +.*\n +ok  CUDA ops +{re.escape(str(path))}; not checked", found)
    monkeypatch.setattr(cuda_toolkits, "homes", list)
    for gpus in ([80], [89], [86, 90]):
        assert build.cuda_for(gpus, toolkit.version[0]).core.path == path
    for gpus, driver in (([75], toolkit.version[0]), ([100], toolkit.version[0]), ([90], 11)):
        with pytest.raises(DenseDemoError, match="no nvcc of CUDA 12 or newer was found"):
            build.cuda_for(gpus, driver)


def test_the_extras_nvcc_is_taken_unless_the_driver_or_the_gpu_is_too_old(tmp_path, monkeypatch):
    def made_up(path, release, codes):
        path.parent.mkdir(parents=True)
        answers = f'[ "$1" = --version ] && echo V{release}.1 || printf "%s\\n" {codes}'
        path.write_text(f"#!/bin/sh\n{answers}\n")
        path.chmod(0o755)
        return path.parents[1]

    extra = made_up(tmp_path / "site/nvidia/cu13/bin/nvcc", "13.0", "sm_75 sm_80 sm_90 sm_100")
    system = made_up(tmp_path / "cuda/bin/nvcc", "12.4", "sm_70 sm_80 sm_90")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(cuda_toolkits, "OWN_HOME", tmp_path / "absent")
    monkeypatch.setenv("PATH", f"{system}/bin:{os.environ['PATH']}")
    for gpu, driver, expected in [
        (90, 13, extra),
        (90, None, extra),
        (90, 12, system),
        (70, 13, system),
    ]:
        assert compilers.choose_toolkit([gpu], driver).home == expected
    with pytest.raises(DenseDemoError, match="cuda is too new for the driver, which runs CUDA 11"):
        compilers.choose_toolkit([90], 11)


@pytest.fixture
def gpu_host(cluster, tmp_path, monkeypatch):
    """A cluster that believes in a GPU, and a function that says which core that GPU's build is."""
    sound = build.emulated()
    sound.build(print)

    def use(path):
        core = dataclasses.replace(sound.core, path=Path(shutil.copy(path, tmp_path)))
        monkeypatch.setattr(build, "cuda_for_gpus", lambda _: dataclasses.replace(sound, core=core))

    require_on_host = self_check.require
    monkeypatch.setattr(self_check, "require", lambda k, _, say: require_on_host(k, (), say))
    return internals.pretended_cluster(gpus=(0,)), use


@pytest.mark.slow
def test_auto_takes_cuda_for_a_gpu_after_one_self_check(gpu_host):
    cluster, use = gpu_host
    use(build.emulated().core.path)
    for expected in (["Checking the cuda-emulated kernels against known answers."], []):
        said = []
        assert internals.choose_kernels("auto", cluster, said.append).name == "cuda-emulated"
        assert said == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("settings[0] *= 1.01f", "their self-check failed: extreme_keys: .*Not equal to tolerance"),
        case(
            "std::abort()",
            "their self-check failed: it was ended by SIGABRT; if .*faulty.so is damaged",
            release=True,
        ),
    ],
)
def test_after_a_failed_self_check_a_job_on_a_gpu_stops(gpu_host, tmp_path, fault, reason):
    cluster, use = gpu_host
    sound, source = build.emulated().core.path, tmp_path / "source/faulty.cc"
    source.parent.mkdir()
    source.write_text(FAULTY_CORE)
    flags = [
        f"-I{compilers.SOURCES}",
        f"-DFAULT={fault}",
        f'-DSOUND="{sound}"',
        "-Wl,--no-as-needed",
    ]
    faulty = source.with_suffix(".so")
    run([*cxx(), "-std=c++17", "-shared", "-fPIC", *flags, source, sound, "-ldl", "-o", faulty])
    use(faulty)
    with pytest.raises(SharedError, match=f"not available: (?s:{reason}.*)--kernels portable"):
        internals.choose_kernels("auto", cluster)


@pytest.mark.slow
def test_after_a_failed_build_a_job_on_a_gpu_stops(cluster, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").symlink_to(shutil.which("false"))
    broken = cuda_toolkits.Toolkit(tmp_path, (13,), ())
    monkeypatch.setattr(build, "cuda_for_gpus", lambda _: build.cuda([1], 13, broken))
    with pytest.raises(SharedError, match="--kernels portable") as stopped:
        internals.choose_kernels("auto", internals.pretended_cluster(gpus=(0,)))
    log = Path(re.search(r"nvcc failed to compile them; see (.*?\.log)", str(stopped.value))[1])
    assert "core.cu" in log.read_text()
    log.unlink()


@pytest.mark.parametrize(
    ("asked", "table_device"),
    [("auto", "auto"), ("cuda", "auto"), ("auto", "cpu"), ("native", "cpu")],
)
def test_without_nvcc_a_gpu_runs_the_portable_kernels_only_if_asked(
    cluster, monkeypatch, asked, table_device
):
    monkeypatch.setattr(cuda_toolkits, "homes", list)
    monkeypatch.setattr(cuda_toolkits, "driver_version", lambda: (12, 2))
    monkeypatch.setattr(ptx, "capabilities", lambda _: [52])  # for which the cache has no build
    gpu = internals.pretended_cluster((0,), table_device)
    with pytest.raises(SharedError, match=r"`densedemo install-nvcc`.*--kernels portable"):
        sharded_engine(gpu, 0, asked, print, Tiers())
    engine = sharded_engine(gpu, 0, "portable", print, Tiers())
    assert engine.kernels == engine.dense_kernels.name == "portable"


@pytest.mark.parametrize("gpus_of_peer", [False, True])
def test_a_cpu_worker_falls_back_only_if_no_worker_has_a_gpu(cluster, monkeypatch, gpus_of_peer):
    def fails(_):
        raise SharedError("no compiler")

    worker = internals.pretended_cluster()
    monkeypatch.setattr(worker, "collectively", fails)
    monkeypatch.setattr(worker, "gather", lambda own: [own(), gpus_of_peer])
    if gpus_of_peer:
        with pytest.raises(SharedError, match=r"no compiler.*--kernels portable"):
            choice.choose_kernels("auto", worker, print)
    else:
        assert choice.choose_kernels("auto", worker, print).name == "portable"


@pytest.mark.parametrize(("capability", "seconds"), [(90, 240), (120, 3840)])
def test_the_self_check_waits_for_the_driver_to_compile_ptx(
    tmp_path, monkeypatch, capability, seconds
):
    def never_ends(command, timeout, **_):
        raise subprocess.TimeoutExpired(command, timeout)

    (tmp_path / "core.so").touch()
    kernels = build.KernelSet("cuda", libraries.Library(tmp_path / "core.so", list), [])
    monkeypatch.setattr(ptx, "tensorflows_capabilities", lambda: [80, 90])
    pretend_gpus(monkeypatch, capability)
    monkeypatch.setattr(subprocess, "run", never_ends)
    with pytest.raises(DenseDemoError, match=f"did not end in {seconds} seconds"):
        self_check.require(kernels, [0], print)


@pytest.mark.parametrize(
    ("asked", "devices", "phrase"),
    [
        ("cuda", {}, "--device cpu runs them on the host"),
        ("cuda", {"gpus": (0,), "table_device": "cpu"}, "leave out --table_device cpu"),
        ("native", {"gpus": (0,)}, "they are for the CPU"),
        ("fast", {}, "choose from auto, native, cuda, portable"),
    ],
)
def test_kernels_that_do_not_suit_the_devices_are_refused(cluster, asked, devices, phrase):
    with pytest.raises(DenseDemoError, match=phrase):
        internals.choose_kernels(asked, internals.pretended_cluster(**devices))
