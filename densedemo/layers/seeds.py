"""The states from which dropout and its like draw their random numbers."""

import keras
import numpy as np
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.hashing import salt
from densedemo.layers.preprocessing import layers_in

_SEEDS = 2**31 - 1  # Keras keeps a seed in 32 bits


def seeds_of(model: keras.Model) -> list[keras.Variable]:
    """Returns the variables of the model's `SeedGenerator`s. Each holds a seed and a count of its draws."""
    weights = set(map(id, model.weights))
    return [v for v in model.variables if id(v) not in weights and "seed" in v.name]


def shared_seeds(model: keras.Model) -> list[keras.Variable]:
    """Returns the seeds of the layers that draw for the global batch, which all workers have alike."""
    layers = (each for each in layers_in(model) if getattr(each, "draws_for_global_batch", False))
    shared = {id(variable) for layer in layers for variable in layer.variables}
    return [seed for seed in seeds_of(model) if id(seed) in shared]


def give_each_worker_its_own(comm: Communicator, model: keras.Model) -> None:
    """Derives every worker's seeds from the first one's, which a checkpoint holds. It is a collective.

    With equal seeds, all workers would drop the same units of their first sample, of their second, and so on.
    The `shared_seeds` stay the first worker's.
    """
    if comm.size == 1 and comm.independent_rank is None:
        return
    if not (seeds := seeds_of(model)):
        return
    shared = set(map(id, shared_seeds(model)))
    ranks = list(comm.local_ranks) if comm.independent_rank is None else [comm.independent_rank]
    first_states = comm.on_first(lambda: [comm.copies(seed)[0].numpy().tolist() for seed in seeds])
    for variable, (seed, *draws) in zip(seeds, first_states, strict=True):
        for rank, copy in zip(ranks, comm.copies(variable), strict=True):
            derived = salt(seed, rank) % _SEEDS if rank and id(variable) not in shared else seed
            copy.assign(tf.constant(np.array([derived, *draws]), copy.dtype))
