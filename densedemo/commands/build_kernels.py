"""Compile the kernels now, for an image or a home that will be read-only."""

import argparse

from densedemo import console
from densedemo.errors import DenseDemoError
from densedemo.kernels import compilers
from densedemo.runtime import loading
from densedemo.runtime.host.cuda_toolkits import Toolkit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "They go into $DENSEDEMO_CACHE, by default ~/.cache/densedemo."
    parser.add_argument(
        "--any_cpu",
        action="store_true",
        help="for other hosts too: use no instructions beyond AVX2 and FMA",
    )
    parser.add_argument(
        "--cuda",
        action="store_true",
        help="also the NCCL ops, and the CUDA kernels for sm_80 and sm_90; this needs nvcc, but no GPU",
    )


def run(args: argparse.Namespace) -> None:
    loading.load_tensorflow(verbose=False)
    from densedemo.kernels import build
    from densedemo.serving.external.library import rows_library

    name = "cuda"  # of the kernels that an error is about
    try:
        toolkits = _toolkit_of_each_cuda() if args.cuda else {}
        cuda = [
            build.cuda(compilers.COMMON_GPUS, major, toolkit) for major, toolkit in toolkits.items()
        ]
        for kernels in [build.native(args.any_cpu), *cuda]:
            name = kernels.name
            kernels.build(console.info)
            kernels.load()
            console.info(f"The {name} kernels are in {kernels.core.path}")
        name = "serving"
        rows_library().build()
    except DenseDemoError as error:
        raise DenseDemoError(f"the {name} kernels cannot be built: {error}.") from error
    if args.cuda:
        _build_nccl_ops()


def _build_nccl_ops() -> None:
    from densedemo.comm.nccl import library

    try:
        ops = library.for_gpus()
        ops.build()
        console.info(f"The NCCL ops are in {ops.path}")
    except DenseDemoError as error:
        console.warn(f"run_sok_mpi will go through the hosts, for want of the NCCL ops: {error}.")


def _toolkit_of_each_cuda() -> dict[int, Toolkit]:
    """Returns a toolkit for each major version of CUDA, since other hosts may have an older driver."""
    best = compilers.choose_toolkit(compilers.COMMON_GPUS, driver=None)
    able = [t for t in compilers.toolkits() if set(t.capabilities) >= set(compilers.COMMON_GPUS)]
    return {toolkit.version[0]: toolkit for toolkit in reversed([best, *able])}
