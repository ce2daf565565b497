"""Batches that come from the generator and no file."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from densedemo.data.batches.base import Batches, Peers
from densedemo.data.features import NEXT_ITEM
from densedemo.data.samples import Samples, concatenate
from densedemo.data.schema import Schema, sequence_schema
from densedemo.data.sources.generator import Generator
from densedemo.data.sources.walks import walks
from densedemo.hashing import salt

_MAX_STEPS = 100
_MAX_KEYS = 1 << 26  # of an epoch, on all processes


def samples_digest(schema: Schema) -> str:
    """Returns what stands for these samples in a checkpoint. The hashed text is a format: never reword it."""
    columns = f"{schema.slots} slots of {schema.nnz} {'key' if schema.nnz == 1 else 'keys'}"
    columns += f", {schema.floats} floats" if schema.floats else ""
    if schema.holds_sequences:
        columns += f", sequences of {schema.max_length}"
    elif schema.lists:
        columns += f", {schema.source['bag_sizes']}"
    ranges = tuple((int(low), int(high)) for low, high in schema.key_ranges or ())
    return f"{salt(f'{columns}, labels/{ranges}'):016x}"


class SyntheticBatches(Batches):
    """One generated epoch, which `preload` puts in memory so that steps never wait for input."""

    name = "synthetic data"
    dropped = eval_samples = 0

    def __init__(self, schema: Schema, batch_size: int, peers: Peers, seed: int) -> None:
        self.schema, self.batch_size = schema, batch_size
        self.notes = []
        digest = samples_digest(schema)
        self.order = {"samples": digest, "global_batch_size": batch_size, "seed": seed}
        keys = schema.slots * schema.nnz + sum(schema.source.get("bag_sizes", []))
        keys = schema.max_length if schema.holds_sequences else keys
        self.steps_per_epoch = min(_MAX_STEPS, max(2, _MAX_KEYS // (batch_size * keys)))
        self._seed, self._share = seed, peers.share(batch_size)
        self._batches: dict[int, Samples] = {}

    def preload(self) -> None:
        for step in range(self.steps_per_epoch):
            self.train_batch(0, step)

    def train_batch(self, epoch: int, step: int) -> Samples:
        if step not in self._batches:
            first, share = step * self.batch_size, self._share
            self._batches[step] = self._generate(range(first + share.start, first + share.stop))
        return self._batches[step]

    def eval_batches(self, batch_size: int) -> Iterator[Samples]:
        yield self.schema.no_samples()

    def _generate(self, numbers: range) -> Samples:
        if self.schema.holds_sequences:
            return walks(self.schema, self._seed, numbers)
        chunks = list(self._generator.chunks(numbers.start, numbers.stop))
        return concatenate(chunks or [self.schema.no_samples()])

    @cached_property
    def _generator(self) -> Generator:
        return Generator(self.schema, self._seed, "uniform", "learnable", np)


def synthetic_sequences(
    items: int, max_length: int, batch_size: int, peers: Peers, seed: int
) -> SyntheticBatches:
    """Returns batches of users' sequences with times, among so many items."""
    schema = sequence_schema(items, max_length, has_times=True, held_out=1, kind="synthetic")
    return SyntheticBatches(replace(schema, labels=(NEXT_ITEM,)), batch_size, peers, seed)
