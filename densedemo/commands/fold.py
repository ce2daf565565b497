"""Write a delta, with its parents, as one full checkpoint."""

import argparse

from densedemo import console
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.fold import fold
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.files import locate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a folder for its newest"
    )
    parser.add_argument(
        "--output", required=True, metavar="DIR", help="a folder without checkpoints"
    )


def run(args: argparse.Namespace) -> None:
    checkpoint = Checkpoint.open(folder.newest(folder.named(args.checkpoint)))
    path = fold(checkpoint, locate(args.output))
    names = ", ".join(link.path.name for link in reversed(checkpoint.chain))
    console.info(f"Folded {names} into {path}")
