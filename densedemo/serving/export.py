"""Exports a checkpoint into a folder that appears whole or not at all."""

import os
import tempfile
from pathlib import Path
from typing import Any

from densedemo import startup
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.errors import DenseDemoError
from densedemo.files import local_path, sync, writing
from densedemo.runtime.settings import Settings


def export(
    checkpoint: Checkpoint, function: str | None, logits: bool, name: str, engine: Any = None
) -> dict[str, Any]:
    """Returns the SavedModel's "inputs" and "outputs". TensorFlow loads once the folder is checked."""
    output = Path(os.path.realpath(local_path(name)))
    with writing(name):
        if output.exists() and not (output.is_dir() and not any(output.iterdir())):
            raise DenseDemoError(f"{name} exists already. Name a new or empty folder.")
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".export-", dir=output.parent)
    with scratch:
        engine = engine or startup.start(Settings("mirrored", "cpu", kernels="portable")).engine
        import tensorflow as tf

        from densedemo.serving import saved_model

        unfinished = Path(scratch.name) / "model"
        try:
            tensors = saved_model.write(engine, checkpoint, function, logits, unfinished)
        except (tf.errors.ResourceExhaustedError, tf.errors.PermissionDeniedError) as error:
            raise DenseDemoError(f"cannot write {name}: {error.message}") from error
        with writing(name):
            for part in (*unfinished.rglob("*"), unfinished):
                sync(part)
            unfinished.replace(output)
    return tensors
