"""Write a checkpoint as a SavedModel that plain TensorFlow serves."""

import argparse

from densedemo import console
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.files import local_path
from densedemo.serving.export import export
from densedemo.serving.options import QUANTIZATIONS, Options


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
    parser.add_argument(
        "--quantize", choices=QUANTIZATIONS, help="store rows so, and say how far scores move"
    )
    parser.add_argument(
        "--data_filename", metavar="FILE", help="compare those scores on this data file"
    )
    parser.add_argument(
        "--since",
        metavar="OLDER",
        help="write an update for the model of that checkpoint, and no SavedModel",
    )


def run(args: argparse.Namespace) -> None:
    checkpoint = Checkpoint.open(folder.newest(local_path(args.checkpoint)))
    options = Options(args.model, args.logits, args.quantize, args.since, args.data_filename)
    for line in [
        f"Exported {checkpoint.path} to {args.output}",
        *export(checkpoint, args.output, options),
    ]:
        console.info(line)
