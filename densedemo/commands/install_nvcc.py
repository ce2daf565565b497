"""Install a CUDA 12 compiler, unless an nvcc here suits the driver and the GPUs."""

import argparse

from densedemo import console
from densedemo.install import nvcc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It goes into this Python environment. On a host with no driver, such as a login node, "
        "only CUDA 12 counts as suitable, since what it builds runs on old and new drivers."
    )
    parser.add_argument(
        "--channel", default=nvcc.CHANNEL, help="the conda channel, or a mirror's URL or folder"
    )


def run(args: argparse.Namespace) -> None:
    toolkit = nvcc.install(args.channel)
    nvcc.check(toolkit)
    console.info(f"The CUDA kernels can be compiled by {toolkit}")
