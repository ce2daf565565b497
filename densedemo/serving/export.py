"""Exports a checkpoint into a folder that appears whole or not at all."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from densedemo import startup
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.held import held
from densedemo.errors import DenseDemoError
from densedemo.files import Location, Name, writing
from densedemo.runtime.settings import Settings
from densedemo.serving.options import Options
from densedemo.serving.output_folders import staged_folder

if TYPE_CHECKING:
    from densedemo.embedding.engine import Engine


def export(
    source: Name, name: Name, options: Options, engine: "Engine | None" = None
) -> tuple[Location, list[str]]:
    """Exports a checkpoint as the folder `name`, on a new engine unless one is given.

    It returns the checkpoint that `source` stood for, and lines that describe the result.
    """
    if options.since:
        _check_older(options.since)
    with ExitStack() as stack:
        checkpoint = stack.enter_context(held(source))
        older = stack.enter_context(held(options.since)) if options.since else None
        unfinished = stack.enter_context(staged_folder(name))
        engine = engine or startup.start(Settings("mirrored", "cpu", kernels="portable")).engine
        import tensorflow as tf  # only now, so that a bad name is refused at once

        from densedemo.serving import contents

        with writing(name):
            try:
                lines = contents.write(engine, checkpoint, older, options, unfinished)
            except (
                tf.errors.ResourceExhaustedError,
                tf.errors.PermissionDeniedError,
                tf.errors.OutOfRangeError,  # a limit on the size of files
            ) as error:
                raise DenseDemoError(f"cannot write {name}: {error.message}") from error
    return checkpoint.path, lines


def _check_older(name: str) -> None:
    if not folder.candidates(path := folder.named(name)) and folder.exists(path):
        raise DenseDemoError(
            f"--since takes the checkpoint that the served model has, and {name} holds none."
        )
