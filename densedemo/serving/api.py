"""`densedemo export`, from a program."""

import os
from dataclasses import replace

from densedemo import console
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.comm.base import Communicator, outside_scopes
from densedemo.embedding.context import current
from densedemo.embedding.engines.sharded import ShardedEngine
from densedemo.files import local_path
from densedemo.runtime import watchdog
from densedemo.serving import export as exporting
from densedemo.serving.options import Options


def export(
    checkpoint: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    logits: bool = False,
    quantize: str | None = None,
    since: str | os.PathLike[str] | None = None,
) -> None:
    """Writes a checkpoint as a SavedModel, as the command does. Every process calls this; the first works.

    Args:
        checkpoint: one, or a folder for its newest. If it was saved with `data`, the model takes raw values.
        output: a new or empty folder.
        logits: the model's outputs are logits, or the values of real labels. They then get the names that
            a runner's have, with probabilities beside them.
        quantize: "fp16" or "int8" stores the rows so. How far that moves the outputs is printed.
        since: an older checkpoint. The folder then gets an update for the model that was exported from it.

    Example:
        densedemo.export(densedemo.save("ckpt", model, optimizer, data=data), "served/1", logits=True)
    """
    context = current()
    context.engine.finish_saving()

    def write() -> None:
        alone = Communicator(replace(context.devices, gpus=(), count=1))
        engine = ShardedEngine(alone, context.seed, "portable", lambda _: None)
        saved = Checkpoint.open(folder.newest(local_path(checkpoint)))
        options = Options(None, logits, quantize, None if since is None else os.fspath(since))
        lines = exporting.export(saved, os.fspath(output), options, engine)
        for line in lines if quantize else ():
            console.info(line)

    with watchdog.phase("exporting a model"):
        context.comm.on_first(lambda: outside_scopes(write))
