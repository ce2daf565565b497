"""The states from which dropout and its like draw their random numbers."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.hashing import salt
from densedemo.layers.preprocessing import layers_in

_SEEDS = 2**31 - 1  # Keras keeps a seed in 32 bits


def seeds_of(model: keras.Model) -> list[Any]:
    """The variables of the model's `SeedGenerator`s. Each holds a seed and a count of its draws."""
    weights = set(map(id, model.weights))
    return [v for v in model.variables if id(v) not in weights and "seed" in v.name]


def give_each_worker_its_own(comm: Communicator, model: keras.Model) -> None:
    """Derives every worker's seeds from the first one's, which a checkpoint holds. It is a collective.

    With equal seeds, all workers would drop the same units of their first sample, of their second, and so on.
    A layer that `draws_for_global_batch` keeps the first worker's, except beside parameter servers, whose
    workers count their draws apart.
    """
    is_served = comm.pod is not None and comm.pod.role == "worker"
    if not ((comm.size > 1 or is_served) and (seeds := seeds_of(model))):
        return
    ranks = [comm.pod.index] if comm.pod and is_served else comm.local_ranks
    alike = [layer for layer in layers_in(model) if getattr(layer, "draws_for_global_batch", False)]
    shared = {id(variable) for layer in alike for variable in layer.variables if not is_served}
    first = comm.on_first(lambda: [comm.copies(seed)[0].numpy().tolist() for seed in seeds])
    for variable, (seed, *rest) in zip(seeds, first, strict=True):
        for rank, copy in zip(ranks, comm.copies(variable), strict=True):
            own = salt(seed, rank) % _SEEDS if rank and id(variable) not in shared else seed
            copy.assign(tf.constant(np.array([own, *rest]), copy.dtype))
