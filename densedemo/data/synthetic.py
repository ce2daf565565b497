"""Batches that come from the generator and no file."""

from collections.abc import Iterator

import numpy as np

from densedemo.data.fileset import Peers
from densedemo.data.generate import Generator
from densedemo.data.reader import Batches
from densedemo.data.samples import Samples, concatenate
from densedemo.data.schema import Schema
from densedemo.hashing import salt

_MAX_STEPS = 100
_MAX_KEYS = 1 << 26  # of an epoch, on all processes


def samples_digest(schema: Schema) -> str:
    """Stands for synthetic samples in a checkpoint. The hashed text is a format: never reword it."""
    columns = f"{schema.slots} slots of {schema.nnz} {'key' if schema.nnz == 1 else 'keys'}"
    columns += f", {schema.floats} floats" if schema.floats else ""
    ranges = tuple((int(low), int(high)) for low, high in schema.key_ranges or ())
    return f"{salt(f'{columns}, labels/{ranges}'):016x}"


class SyntheticBatches(Batches):
    """An epoch is generated beforehand and held in memory, so that steps never wait for input."""

    name = "synthetic data"
    dropped = eval_samples = 0

    def __init__(self, schema: Schema, batch_size: int, peers: Peers, seed: int) -> None:
        self.schema, self.batch_size, self.notes = schema, batch_size, []
        self.order = {
            "samples": samples_digest(schema),
            "global_batch_size": batch_size,
            "seed": seed,
        }
        keys, share = schema.slots * schema.nnz, batch_size // peers.count
        self.steps_per_epoch = min(_MAX_STEPS, max(2, _MAX_KEYS // (batch_size * keys)))
        generator = Generator(schema, seed, "uniform", "learnable", np)
        starts = (step * batch_size + peers.index * share for step in range(self.steps_per_epoch))
        self._batches = [concatenate([*generator.chunks(start, start + share)]) for start in starts]

    def train_batch(self, epoch: int, step: int) -> Samples:
        return self._batches[step]

    def eval_batches(self, batch_size: int) -> Iterator[Samples]:
        yield self.schema.no_samples()
