"""The public `densedemo.export`, which does in a program what the command does."""

from collections.abc import Sequence
from dataclasses import replace

import keras

from densedemo import console
from densedemo.arrays import Nest
from densedemo.comm.base import Communicator
from densedemo.embedding.context import current
from densedemo.embedding.sharded import sharded_engine
from densedemo.errors import DenseDemoError
from densedemo.files import Name, locate
from densedemo.runtime import watchdog
from densedemo.runtime.scopes import outside_scopes
from densedemo.serving import export as exporting
from densedemo.serving.options import ModelNeededError, Options
from densedemo.tiers import Tiers


def export(
    checkpoint: Name,
    output: Name,
    *,
    model: keras.Model | str | None = None,
    inputs: Nest = None,
    logits: bool = False,
    quantize: str | None = None,
    updatable: bool = False,
    since: Name | None = None,
    candidate: str | Sequence[str] = (),
    tables: str = "internal",
    data_filename: Name | None = None,
    top_k: int | None = None,
) -> None:
    """Writes a checkpoint as a SavedModel, as the command does. Every process calls this; the first works.

    Args:
        checkpoint: one, or a folder for its newest. If it was saved with `data`, the model takes raw values.
        output: a new or empty folder.
        model: needed if it is subclassed or has layers of your own: the model itself, or the name
            "package.module:function" as for `--model`. The weights are the checkpoint's, and the model
            keeps its own.
        inputs: a batch of a subclassed model's inputs, or `tf.TensorSpec`s in their place. A checkpoint
            knows them if it was saved with `data`, or if a `Trainer` has run the model.
        logits: the model's outputs are logits, or the values of real labels. They then get the names that
            a runner's have, with probabilities beside them.
        quantize: "fp16" or "int8" stores the rows so. How far that moves the outputs is printed.
        updatable: add the signature `update`, with which any client can replace the weights.
        since: an older checkpoint. The folder then gets an update for the model that was exported from it.
        candidate: add the signature `rank`, in which these inputs have an entry for each candidate.
        tables: "external" writes the rows into a file that `densedemo serve` maps into memory.
        data_filename: a data file or a log, for warm-up requests and to compare quantized scores on.
        top_k: how many items a next-item model gives for each history. By default that is 100.

    Example:
        densedemo.export(densedemo.save("ckpt", model, optimizer, data=data), "served/1", logits=True)
    """
    context = current()
    context.finish_saving()

    def write() -> None:
        if not isinstance(model, keras.Model | str | None):
            raise DenseDemoError(
                f"`model` takes a keras.Model or a function's name, not {type(model).__name__}."
            )
        alone = Communicator(replace(context.devices, gpus=(), count=1))
        engine = sharded_engine(alone, context.seed, "portable", lambda _: None, Tiers())
        older = None if since is None else str(locate(since))
        policy = keras.config.dtype_policy()
        samples = None if data_filename is None else str(locate(data_filename))
        names = candidate.split(",") if isinstance(candidate, str) else list(candidate)
        options = Options(
            model, logits, quantize, older, samples, updatable, inputs, names, tables, top_k
        )
        try:
            _, lines = exporting.export(checkpoint, output, options, engine)
        except ModelNeededError as error:
            raise DenseDemoError(f"{error.fact}. Pass the model itself as `model`.") from error
        finally:
            keras.config.set_dtype_policy(policy)  # a model function runs under float32
        if quantize:
            for line in lines:
                console.info(line)

    with watchdog.phase("exporting a model"):
        context.comm.on_first(lambda: outside_scopes(write))
