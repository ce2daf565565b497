"""Builds again the model that a checkpoint was saved from."""

import importlib
import pkgutil
from dataclasses import dataclass, fields, replace
from typing import Any

import keras

from densedemo import layers
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.comm.base import Communicator
from densedemo.data.schema import Schema
from densedemo.embedding.stand_in import answered_by
from densedemo.embedding.table import LIFETIME_OPTIONS
from densedemo.errors import DenseDemoError
from densedemo.models import catalog
from densedemo.training import builders
from densedemo.training.inputs import feeding
from densedemo.training.inputs.reader import spec_for
from densedemo.training.tasks import drop_final_sigmoid

_OF_TRAINING = (*LIFETIME_OPTIONS, "dtype")  # which change no score, and which not all kernels have
_NO_CAP = 2**31 - 1  # a cap on each worker's rows was chosen for the workers that trained


@dataclass(frozen=True)
class Trained:
    model: keras.Model  # with initial values; `state.read` gives it the checkpoint's
    gives_logits: bool  # known only of a runner's model


def schema_of(checkpoint: Checkpoint) -> Schema | None:
    data = checkpoint.manifest.notes.get("data")
    return Schema.from_json(data["schema"]) if data else None


def rebuild(
    comm: Communicator, checkpoint: Checkpoint, schema: Schema | None, function: str | None
) -> Trained:
    """From `function` if given, else from the runner's flags, else from the Keras config."""
    notes = checkpoint.manifest.notes
    if function or "run" in notes:
        config, saved = catalog.all_flags(), notes["run"]["flags"] if "run" in notes else {}
        known = {item.name: saved[item.name] for item in fields(config) if item.name in saved}
        known |= {name: tuple(value) for name, value in known.items() if isinstance(value, list)}
        flags = config(**known)
        cap = flags.max_vocabulary_size_per_gpu and _NO_CAP
        flags = replace(flags, model=function or flags.model, max_vocabulary_size_per_gpu=cap)
        plain: Any = dict.fromkeys(catalog.TABLE_FLAGS[option] for option in _OF_TRAINING)
        if any(getattr(flags, catalog.TABLE_FLAGS[option]) for option in LIFETIME_OPTIONS):
            plain["max_vocabulary_size_per_gpu"] = _NO_CAP  # so that its tables still grow
        flags, seed = replace(flags, **plain), checkpoint.manifest.seed
        model = builders.model_from_flags(
            comm, flags, spec_for(schema or Schema(0, 0)), seed, "fp32"
        )
        if schema:
            builders.create_weights(comm, model, schema)
        elif not isinstance(model, keras.Function | keras.Sequential):
            raise DenseDemoError(
                "the inputs of a subclassed model are not known. Save it with `data=`, or give "
                "--model a function that wraps it in a functional model."
            )
        if schema and "run" in notes:
            drop_final_sigmoid(flags.model, model, schema)
        return Trained(model, "run" in notes)
    for module in pkgutil.iter_modules(layers.__path__):  # they register themselves with Keras
        importlib.import_module(f"{layers.__name__}.{module.name}")
    try:
        with comm.scope(), answered_by(feeding.shape_only):
            model = keras.saving.deserialize_keras_object(_uncapped(notes.get("keras")))
        if not isinstance(model, keras.Function | keras.Sequential) or not model.built:
            raise ValueError("it is subclassed, or has no config")
    except (TypeError, ValueError, KeyError, ImportError) as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise DenseDemoError(
            f"Keras cannot build the model of {checkpoint.path} again ({reason}). Pass "
            "--model package.module:function, a function of a ModelSpec that builds it."
        ) from error
    return Trained(model, False)


def _uncapped(config: Any) -> Any:
    if isinstance(config, dict):
        dropped = (
            ("max_rows_per_worker", *_OF_TRAINING) if "first_key" in config else ()
        )  # of a Table
        return {name: _uncapped(value) for name, value in config.items() if name not in dropped}
    return list(map(_uncapped, config)) if isinstance(config, list) else config
