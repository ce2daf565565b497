"""Makes the workers' copies of a model agree before its first step."""

import keras

from densedemo.comm.base import Communicator
from densedemo.embedding.anchor import without_anchors
from densedemo.layers import preprocessing, seeds
from densedemo.training.step.statistics import is_averaged


def share_first_weights(comm: Communicator, model: keras.Model, statistics: bool = True) -> None:
    """Gives every process the first one's dense weights, frozen ones too, and each worker its own seeds.

    It is a collective, and refuses layers that were adapted to different data. Moving statistics are
    left as they are unless `statistics` is true.
    """
    preprocessing.check_adapted_alike(comm, model)
    floats = [weight for weight in without_anchors(model.weights) if "float" in weight.dtype]
    comm.broadcast([weight for weight in floats if statistics or not is_averaged(weight)])
    seeds.give_each_worker_its_own(comm, model)
