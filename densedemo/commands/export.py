"""Write a checkpoint as a SavedModel that plain TensorFlow serves."""

import argparse

from densedemo import console
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.files import local_path
from densedemo.serving.export import export


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a folder for its newest"
    )
    parser.add_argument(
        "--model",
        metavar="MODULE:FUNCTION",
        help="builds the model, where the checkpoint cannot say how",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--logits",
        action="store_true",
        help="a model from densedemo.save gives logits: add probabilities",
    )


def run(args: argparse.Namespace) -> None:
    checkpoint = Checkpoint.open(folder.newest(local_path(args.checkpoint)))
    tensors = export(checkpoint, args.model, args.logits, args.output)
    console.info(f"Exported {checkpoint.path} to {args.output}")
    for title, named in tensors.items():
        console.info(
            f"{title.title()}: " + ", ".join(f"{n} ({t.dtype.name})" for n, t in named.items())
        )
