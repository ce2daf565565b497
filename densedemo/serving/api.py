"""`densedemo export`, from a program."""

import os
from dataclasses import replace

from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.comm.base import Communicator, outside_scopes
from densedemo.embedding.context import current
from densedemo.embedding.engines.sharded import ShardedEngine
from densedemo.files import local_path
from densedemo.runtime import watchdog
from densedemo.serving import export as exporting


def export(
    checkpoint: str | os.PathLike[str], output: str | os.PathLike[str], *, logits: bool = False
) -> None:
    """Writes a checkpoint as a SavedModel, as the command does. Every process calls this; the first works.

    Args:
        checkpoint: one, or a folder for its newest. If it was saved with `data`, the model takes raw values.
        output: a new or empty folder.
        logits: the model's outputs are logits, or the values of real labels. They then get the names that
            a runner's have, with probabilities beside them.

    Example:
        densedemo.export(densedemo.save("ckpt", model, optimizer, data=data), "served/1", logits=True)
    """
    context = current()

    def write() -> None:
        alone = Communicator(replace(context.devices, gpus=(), count=1))
        engine = ShardedEngine(alone, context.seed, "portable", lambda _: None)
        saved = Checkpoint.open(folder.newest(local_path(checkpoint)))
        exporting.export(saved, None, logits, os.fspath(output), engine)

    with watchdog.phase("exporting a model"):
        context.comm.on_first(lambda: outside_scopes(write))
