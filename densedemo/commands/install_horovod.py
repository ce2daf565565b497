"""Build and install Horovod against the TensorFlow of this environment."""

import argparse
from pathlib import Path

from densedemo.install import horovod


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--gpu",
        choices=["auto", "nccl", "none"],
        default="auto",
        help="build NCCL collectives; auto does so where there is an NVIDIA GPU and it can",
    )
    add("--source", type=Path, help=f"horovod-{horovod.VERSION}.tar.gz, if already fetched")


def run(args: argparse.Namespace) -> None:
    horovod.install(args.gpu, args.source)
