"""Write a checkpoint as a SavedModel that plain TensorFlow serves."""

import argparse

from densedemo import console, limits
from densedemo.serving.export import export
from densedemo.serving.options import DEFAULT_TOP_K, QUANTIZATIONS, TABLE_PLACES, Options


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a checkpoint, or a folder of checkpoints, of which the newest is taken",
    )
    parser.add_argument(
        "--model",
        metavar="MODULE:FUNCTION",
        help="the function that builds the model; it is needed unless the model is built in, or "
        "was saved with a Keras config that has only Keras's and densedemo's layers",
    )


def add_top_k(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--top_k",
        type=console.up_to(limits.TOP_K),
        metavar="K",
        help=f"for a next-item model: give each user's K best items (default: {DEFAULT_TOP_K})",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument(
        "--output",
        required=True,
        metavar="DIR",
        help="the folder to write to, which must be new or empty",
    )
    parser.add_argument(
        "--logits",
        action="store_true",
        help="for a model that a program saved with densedemo.save: its outputs are logits, so "
        "also output their probabilities",
    )
    parser.add_argument(
        "--quantize",
        choices=QUANTIZATIONS,
        help="store the tables' rows in this smaller type, and print how far that moves the scores",
    )
    parser.add_argument(
        "--data_filename",
        metavar="FILE",
        help="a data file, or a log for a model of named features. Warm-up requests are modelled on its "
        "samples, and --quantize compares their scores (default: none, and stored rows drawn at random)",
    )
    parser.add_argument(
        "--candidate",
        metavar="INPUTS",
        type=lambda text: [name.strip() for name in text.split(",")],
        default=[],
        help="add the signature `rank`, in which these inputs, separated by commas, have an entry for each "
        "candidate, and the user's have one",
    )
    add_top_k(parser)
    parser.add_argument(
        "--tables",
        choices=TABLE_PLACES,
        default="internal",
        help="external writes the rows into a file that `densedemo serve` maps, so that they need not fit in "
        "memory; no other server can load such a model",
    )
    parser.add_argument(
        "--updatable",
        action="store_true",
        help="add the signature `update`, through which a served model takes the updates that "
        "--since writes; under TensorFlow Serving, any client can then replace the weights",
    )
    parser.add_argument(
        "--since",
        metavar="OLDER",
        help="in place of a SavedModel, write an update that brings a model which was exported "
        "from the checkpoint OLDER up to this one",
    )


def run(args: argparse.Namespace) -> None:
    options = Options(
        args.model,
        args.logits,
        args.quantize,
        args.since,
        args.data_filename,
        args.updatable,
        candidate=args.candidate,
        tables=args.tables,
        top_k=args.top_k,
    )
    path, lines = export(args.checkpoint, args.output, options)
    for line in [f"Exported {path} to {args.output}", *lines]:
        console.info(line)
