"""Write a checkpoint as a SavedModel that plain TensorFlow serves."""

import argparse
import os
import tempfile
from pathlib import Path

from densedemo import console
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.errors import DenseDemoError
from densedemo.files import local_path, sync, writing
from densedemo.runtime import startup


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


def run(args: argparse.Namespace) -> None:
    path, output = local_path(args.checkpoint), Path(os.path.realpath(local_path(args.output)))
    if not (found := folder.candidates(path)):
        raise folder.none_found(path)
    checkpoint = Checkpoint.open(found[0])
    with writing(args.output):
        if output.exists() and not (output.is_dir() and not any(output.iterdir())):
            raise DenseDemoError(f"{args.output} exists already. Name a new or empty folder.")
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".export-", dir=output.parent)
    with scratch:
        cluster = startup.join("mirrored", "cpu", verbose=False)
        import tensorflow as tf

        from densedemo.embedding.engines.base import activate
        from densedemo.embedding.engines.sharded import ShardedEngine
        from densedemo.serving import saved_model

        activate(ShardedEngine(cluster, checkpoint.manifest.seed, "portable"))
        unfinished = Path(scratch.name) / "model"
        try:
            tensors = saved_model.write(checkpoint, args.model, unfinished)
        except (tf.errors.ResourceExhaustedError, tf.errors.PermissionDeniedError) as error:
            raise DenseDemoError(f"cannot write {args.output}: {error.message}") from error
        with writing(args.output):
            for part in (*unfinished.rglob("*"), unfinished):
                sync(part)
            unfinished.replace(output)
    console.info(f"Exported {checkpoint.path} to {args.output}")
    for title, named in zip(("Inputs", "Outputs"), tensors.values(), strict=True):
        console.info(f"{title}: " + ", ".join(f"{n} ({t.dtype.name})" for n, t in named.items()))
