"""Compile the native kernels now, for an image or a home that will be read-only."""

import argparse

from densedemo import console
from densedemo.cluster import startup
from densedemo.errors import DenseDemoError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "They go into $DENSEDEMO_CACHE, by default ~/.cache/densedemo."
    parser.add_argument(
        "--any_cpu",
        action="store_true",
        help="for other hosts too: use no instructions beyond AVX2 and FMA",
    )


def run(args: argparse.Namespace) -> None:
    startup.load_tensorflow(verbose=False)
    from densedemo.embedding.kernels import build

    try:
        library = build.build(console.info, args.any_cpu)
        build.load(console.info)
    except DenseDemoError as error:
        raise DenseDemoError(f"the native kernels cannot be built: {error}.") from error
    console.info(f"The native kernels are in {library}")
