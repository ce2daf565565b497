"""Batches that come from the generator and no file."""

from collections.abc import Iterator

import numpy as np

from densedemo.data.fileset import Peers
from densedemo.data.generate import Generator
from densedemo.data.reader import Batches
from densedemo.data.samples import Samples, concatenate
from densedemo.data.schema import Schema
from densedemo.hashing import salt

_MOST_STEPS = 100
_MOST_KEYS = 1 << 26  # of an epoch, on all processes
_CHUNK_KEYS = 1 << 14


class SyntheticBatches(Batches):
    """An epoch is generated beforehand and held in memory, so that steps never wait for input."""

    name = "synthetic data"
    dropped = eval_samples = 0

    def __init__(self, schema: Schema, batch_size: int, peers: Peers, seed: int) -> None:
        self.schema, self.batch_size, self.notes = schema, batch_size, []
        shape = schema.describe(), schema.key_ranges
        self.order = {
            "samples": f"{salt(*shape):016x}",
            "global_batch_size": batch_size,
            "seed": seed,
        }
        keys, share = schema.slots * schema.nnz, batch_size // peers.count
        self.steps_per_epoch = min(_MOST_STEPS, max(2, _MOST_KEYS // (batch_size * keys)))
        generator, chunk = (
            Generator(schema, seed, "uniform", "learnable", np),
            max(1, _CHUNK_KEYS // keys),
        )

        def generate(first: int) -> Samples:
            starts = range(first, first + share, chunk)
            return concatenate(
                [generator.samples(s, min(s + chunk, first + share)) for s in starts]
            )

        firsts = (step * batch_size + peers.index * share for step in range(self.steps_per_epoch))
        self._batches = list(map(generate, firsts))

    def train_batch(self, epoch: int, step: int) -> Samples:
        return self._batches[step]

    def eval_batches(self, batch_size: int) -> Iterator[Samples]:
        yield self.schema.no_samples()
