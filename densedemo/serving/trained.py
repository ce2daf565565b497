"""Builds again the model that a checkpoint was saved from. Only the user names code to import."""

from dataclasses import dataclass, fields

import keras

from densedemo.arrays import Nest
from densedemo.checkpoint import input_specs, vocabularies
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.comm.base import Communicator
from densedemo.data.schema import Schema, positional_schema
from densedemo.embedding.placeholder import answered_by
from densedemo.embedding.table import LIFETIME_OPTIONS
from densedemo.errors import DenseDemoError
from densedemo.models import catalog
from densedemo.models.spec import spec_for
from densedemo.serving import keras_config
from densedemo.serving.options import ModelNeededError
from densedemo.training import building
from densedemo.training.inputs import batches, feeding
from densedemo.training.tasks import drop_final_sigmoid

_NO_CAP = 2**31 - 1  # a cap on each worker's rows was chosen for the workers that trained


@dataclass(frozen=True)
class Trained:
    """A checkpoint's model, built again."""

    # It has the checkpoint's vocabularies, and `restoring.restore` gives it the weights.
    model: keras.Model
    gives_logits: bool  # known only of a runner's model
    inputs: Nest = None  # the specs of a subclassed model's inputs, if no schema describes them


def rebuild(
    comm: Communicator,
    checkpoint: Checkpoint,
    schema: Schema | None,
    given: keras.Model | str | None,
    inputs: Nest = None,
) -> Trained:
    """Returns the checkpoint's model, with its vocabularies and without its weights.

    The model is the `given` one, or that of the function so named. Without either, it comes from a
    runner's flags or else from the Keras config. `inputs` is a batch of a subclassed model's
    inputs.
    """
    notes = checkpoint.manifest.notes
    is_live = isinstance(given, keras.Model)
    if isinstance(given, keras.Model):
        model = given
    elif given or "run" in notes:
        model = _from_flags(comm, checkpoint, schema, given)
    else:
        model = _from_config(comm, checkpoint)
    if not is_live and vocabularies.layers_match(
        checkpoint, model
    ):  # a layer's width may depend on them
        vocabularies.load(checkpoint, model)
    specs = _input_specs(checkpoint, model, schema, inputs)
    if specs is not None and not (is_live and model.built):
        with answered_by(feeding.shape_only):
            feeding.build(comm, model, batches.empty(specs))
    elif schema and not (is_live and model.built):
        building.create_weights(comm, model, schema)
    (vocabularies.check_same if is_live else vocabularies.load)(checkpoint, model)
    if names := vocabularies.missing_from(model):
        raise ModelNeededError(
            f"{checkpoint.path} lacks the vocabulary of layer {names[0]!r}, so the model must bring it"
        )
    if schema and "run" in notes and not is_live:
        drop_final_sigmoid(given or notes["run"]["flags"].get("model", ""), model, schema)
    return Trained(model, "run" in notes, specs)


def _from_flags(
    comm: Communicator, checkpoint: Checkpoint, schema: Schema | None, function: str | None
) -> keras.Model:
    """Returns the model that a runner's saved flags give, without the options that only training needs."""
    notes = checkpoint.manifest.notes
    config = catalog.all_flags()
    saved = notes["run"]["flags"] if "run" in notes else {}
    known = {item.name: saved[item.name] for item in fields(config) if item.name in saved}
    known |= {name: tuple(value) for name, value in known.items() if isinstance(value, list)}
    known["model"] = function or known.get("model", catalog.DEFAULT_MODEL)
    if not function and known["model"] not in list(catalog.built_in()):
        raise ModelNeededError(
            f"{checkpoint.path} was trained with the model {known['model']!r}, which is not built in, "
            "and a checkpoint may not choose code to run"
        )
    has_lifetimes = any(known.get(catalog.TABLE_FLAGS[option]) for option in LIFETIME_OPTIONS)
    if has_lifetimes or known.get("max_vocabulary_size_per_gpu"):
        known["max_vocabulary_size_per_gpu"] = _NO_CAP  # so that its tables still grow
    known |= {catalog.TABLE_FLAGS[option]: None for option in keras_config.OF_TRAINING}
    flags = config(**known)
    spec = spec_for(schema or positional_schema(0, 0))
    return building.model_from_flags(comm, flags, spec, checkpoint.manifest.seed, "fp32")


def _from_config(comm: Communicator, checkpoint: Checkpoint) -> keras.Model:
    try:
        with comm.scope(), answered_by(feeding.shape_only):
            return keras_config.model_from(checkpoint.manifest.notes.get("keras"))
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise ModelNeededError(
            f"the model of {checkpoint.path} cannot be built from its config ({reason})"
        ) from error


def _input_specs(
    checkpoint: Checkpoint, model: keras.Model, schema: Schema | None, example: Nest
) -> Nest:
    """Returns the specs of a subclassed model's inputs, or None if the model or the schema has them."""
    is_sequential = isinstance(model, keras.Sequential) and model.built
    if schema or is_sequential or isinstance(model, keras.Function):
        if example is not None:
            raise DenseDemoError(
                "`inputs` is for a subclassed model that was saved without `data`. Leave it out."
            )
        return None
    specs = input_specs.noted_in(checkpoint) if example is None else input_specs.of(example)
    if specs is None:
        raise DenseDemoError(
            f"{checkpoint.path} does not say which inputs its subclassed model takes. Give "
            "densedemo.export a batch of them as `inputs`, or name a function that wraps the model in "
            "a functional one."
        )
    return specs
