"""Builds the model that `--model` names, for the runners and for the commands that read checkpoints."""

from dataclasses import replace

import keras

from densedemo.arrays import Nest
from densedemo.comm.base import Communicator
from densedemo.data.schema import Schema
from densedemo.embedding.placeholder import answered_by
from densedemo.errors import DenseDemoError
from densedemo.models import catalog
from densedemo.models.spec import ModelSpec
from densedemo.runtime.precision import POLICIES
from densedemo.training.inputs import feeding
from densedemo.training.inputs.tensors import as_batch


def model_from_flags(
    comm: Communicator, flags: catalog.ModelConfig, data: ModelSpec, seed: int, precision: str
) -> keras.Model:
    """Returns what the model function makes of the data and the flags. No table gets rows yet.

    This sets Keras's dtype policy and its seed for the whole process.
    """
    function = catalog.find_model(flags.model)
    keras.config.set_dtype_policy(POLICIES[precision])
    keras.utils.set_random_seed(seed)
    with comm.scope(), answered_by(feeding.shape_only):
        model = function(replace(data, flags=flags))
    if not isinstance(model, keras.Model):
        raise DenseDemoError(
            f"{flags.model} must return a keras.Model, not {type(model).__name__}."
        )
    return model


def create_weights(comm: Communicator, model: keras.Model, schema: Schema) -> Nest:
    """Creates the dense weights that the model lacks, and returns a sample of its output.

    The tables get no rows, because they may yet be found not to fit in memory.
    """
    with answered_by(feeding.shape_only):
        return feeding.build(comm, model, as_batch(schema.no_samples(), schema)[0])
