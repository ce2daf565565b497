"""The fused layers as they are built for other CPUs, on any number of threads, and under the sanitizers."""

import pickle
import platform
import re
from unittest import mock

import numpy as np
import pytest

from densedemo.kernels import build, compilers
from densedemo.kernels.compiled.layers import FusedLayers
from densedemo.runtime.host import machine
from tests.kernels.builds import cached_build
from tests.kernels.test_sanitizers import compile_command, sanitizer_variables
from tests.layers.fused_cases import CASES, Draws, assert_close, case_named, results_of
from tests.support import internals
from tests.support.processes import python, run
from tests.support.tiers import case
from tools.gpu_check import attention
from tools.gpu_check.ctypes_core import Call, Core
from tools.gpu_check.layers import Settings

pytestmark = pytest.mark.slow
# Without the instructions, the compiler does the work of AVX-512's registers in narrower ones.
WIDE = (
    ["-mavx512f"]
    if "avx512f" in machine.cpu_field("flags")
    else ["-DDD_AS_IF_AVX512", "-Wno-psabi"]
)
CPUS = {"sse2": [], "avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx2", *WIDE]}


@pytest.fixture(scope="module")
def calls(cluster, tmp_path_factory):
    """A file with each case's call, and what this machine's own build gives for them."""
    internals.use_engine("native")
    recorded, original = [], FusedLayers._run

    def noting(self, layer, operands, shape, option=0, layout=None, saved=0, integers=None, rate=0):
        output, backward = original(
            self, layer, operands, shape, option, layout, saved, integers, rate
        )
        given = None if layout is None else layout.row_splits, integers
        inputs = [np.zeros(0, np.int64) if each is None else each.numpy() for each in given]
        arrays = [each.numpy() for each in operands]
        recorded.append((layer, arrays, Draws()(*output.shape), Settings(*inputs, option, rate)))
        return output, backward

    with mock.patch.object(FusedLayers, "_run", noting):
        results = {name: results_of(*case_named(name)) for name in CASES}
    path = tmp_path_factory.mktemp("layers") / "calls"
    path.write_bytes(pickle.dumps(dict(zip(CASES, recorded, strict=True))))
    return path, results


def repeat(calls, library, threads, **variables):
    output = calls[0].with_name("results")
    python("-m", "tests.layers.bare", library, threads, calls[0], output, **variables)
    results = pickle.loads(output.read_bytes())
    for name, expected in calls[1].items():
        assert_close(results[name], expected, name)
    return {name: [each.tobytes() for each in arrays] for name, arrays in results.items()}


def test_threads_change_no_bit_in_this_machines_build(calls):
    library = build.native_for_this_cpu().core.path
    assert repeat(calls, library, 1) == repeat(calls, library, 2) == repeat(calls, library, 3)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these builds are for x86")
@pytest.mark.parametrize("cpu", [case(cpu, release=cpu != "avx512") for cpu in CPUS])
def test_every_register_width_gives_the_answer_and_threads_change_no_bit(calls, cpu):
    command = ["g++", *compilers.FUSED_LAYERS, *CPUS[cpu], "-O1", "-Wall", "-Wextra"]
    library = cached_build(f"layers-{cpu}", command)
    assert repeat(calls, library, 1) == repeat(calls, library, 6)


@pytest.mark.parametrize(
    "sanitizer", [case("address,undefined", release=True), case("thread", release=True)]
)
def test_the_sanitizers_find_nothing(calls, sanitizer):
    command = [*compile_command(compilers.FUSED_LAYERS, sanitizer), "-march=native"]
    repeat(calls, cached_build("layers-sanitized", command), 3, **sanitizer_variables(sanitizer))


@pytest.mark.skipif("avx2" not in machine.cpu_field("flags"), reason="it reads x86's instructions")
def test_a_whole_tile_of_a_product_keeps_its_sums_in_registers(calls):
    """Spills change no result, and cost a third of the speed."""
    library = build.native_for_this_cpu().core.path
    listing = run(["objdump", "--disassemble", "--demangle", library]).stdout
    shape = "6, 4" if "avx512f" in machine.cpu_field("flags") else "4, 3"
    tiles = re.findall(rf"(?s)<void [\w:]*MultiplyTiles<{shape}>[^\n]*>:\n(.*?)\n\n", listing)
    assert "vfmadd" in "".join(tiles)
    assert not re.findall(r"%[yz]mm\d+,\S*\(%rsp\)", "".join(tiles))


@pytest.mark.parametrize("layer", attention.LAYERS)
@pytest.mark.parametrize("kernels", [build.native_for_this_cpu, case(build.emulated, release=True)])
def test_the_gpu_checks_attention_passes_without_tensorflow(kernels, layer):
    kernels().build(print)
    core = Core(kernels().core.path, call=Call(stream=1))
    attention.check(core, layer)
    assert attention.milliseconds(core, layer, [2], 4) > 0
