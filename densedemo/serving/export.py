"""Exports a checkpoint into a folder that appears whole or not at all."""

import os
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from densedemo import startup
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.checkpoint.held import held
from densedemo.errors import DenseDemoError
from densedemo.files import local_path, scratch_folder, sync, writing
from densedemo.runtime.settings import Settings
from densedemo.serving.options import Options

if TYPE_CHECKING:
    from densedemo.embedding.engine import Engine


def export(
    source: str, name: str, options: Options, engine: "Engine | None" = None
) -> tuple[Path, list[str]]:
    """Exports a checkpoint as the folder `name`, on a new engine unless one is given.

    It returns the checkpoint that `source` stood for, and lines that describe the result.
    """
    if options.since:
        _check_older(options.since)
    with (
        held(source) as checkpoint,
        held(options.since) if options.since else nullcontext() as older,
    ):
        return checkpoint.path, _write(checkpoint, older, name, options, engine)


def _write(
    checkpoint: Checkpoint,
    older: Checkpoint | None,
    name: str,
    options: Options,
    engine: "Engine | None",
) -> list[str]:
    """Writes the folder, and returns lines about it. TensorFlow is only loaded once the name is checked."""
    output = Path(os.path.realpath(local_path(name)))
    with ExitStack() as stack:
        with writing(name):
            if output.exists() and not (output.is_dir() and not any(output.iterdir())):
                raise DenseDemoError(f"{name} exists already. Name a new or empty folder.")
            scratch = stack.enter_context(scratch_folder(output.parent))
        engine = engine or startup.start(Settings("mirrored", "cpu", kernels="portable")).engine
        import tensorflow as tf

        from densedemo.serving import drift, updates
        from densedemo.serving.saved_model import ServedModel

        unfinished = scratch / "model"
        if older:
            updates.check_same_model(older, checkpoint)
        served = ServedModel(engine, checkpoint, options)
        moved = drift.report(served, options.samples) if options.quantize else []
        try:
            with writing(name):
                lines = (
                    served.write_update(unfinished, older) if older else served.write(unfinished)
                )
        except (
            tf.errors.ResourceExhaustedError,
            tf.errors.PermissionDeniedError,
            tf.errors.OutOfRangeError,  # a limit on the size of files
        ) as error:
            raise DenseDemoError(f"cannot write {name}: {error.message}") from error
        with writing(name):
            for part in (*unfinished.rglob("*"), unfinished):
                sync(part)
            unfinished.replace(output)
    return lines + moved


def _check_older(name: str) -> None:
    if not folder.candidates(path := local_path(name)) and os.path.exists(path):
        raise DenseDemoError(
            f"--since takes the checkpoint that the served model has, and {name} holds none."
        )
