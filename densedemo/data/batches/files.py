"""The batches of data files whose samples are trained on as they are stored."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import pairwise

import numpy as np

from densedemo.arrays import Array
from densedemo.data.batches.base import Batches, Peers
from densedemo.data.batches.fileset import FileSet
from densedemo.data.batches.parts import Part, PartsInTurn, ShardWindows
from densedemo.data.compatibility import common_schema
from densedemo.data.samples import Samples, concatenate, slices
from densedemo.data.statistics.reference import Reference, reference_of
from densedemo.errors import DenseDemoError
from densedemo.hashing import permute

_MOST_OPEN_SHARDS = 8  # a process with more reads them for many steps at once
# The sample of `reference` has so many stretches, of up to so many rows.
_STRETCHES, _STRETCH = 64, 256


class FileBatches(Batches):
    """Batches from files that are read one after another, or from shards that take turns."""

    def __init__(
        self,
        train: FileSet,
        batch_size: int,
        peers: Peers,
        evaluation: FileSet | None = None,
        eval_fraction: float = 0.0,
        shuffle_seed: int | None = None,
    ) -> None:
        self.batch_size, self._peers, self._seed = batch_size, peers, shuffle_seed
        sets = [train, evaluation] if evaluation else [train]
        self.name = train.name
        self.notes = [note for files in sets for note in files.notes]
        self.schema = common_schema({files.name: files.schema for files in sets})
        self.order = {
            "samples": train.identity,
            "global_batch_size": batch_size,
            "eval_fraction": eval_fraction,
            "shuffle": shuffle_seed is not None,
            "seed": shuffle_seed,
        }
        train_sizes = train.training_sizes(eval_fraction)
        self._parts = parts = {
            i: Part(file, i, 0, train_sizes[i]) for i, file in train.files.items()
        }
        # Shards take turns to add a sample to a batch. Files read in turn are like one shard.
        if train.interleaved:
            self._shards = {i: PartsInTurn([part]) for i, part in parts.items()}
            shard_sizes = train_sizes
        else:
            self._shards = {0: PartsInTurn(list(parts.values()))}
            shard_sizes = [sum(train_sizes)]
        self._shard_count = len(shard_sizes)
        self._windows = None
        if len(own := peers.shards_to_read(self._shard_count)) > _MOST_OPEN_SHARDS:
            own_parts = [parts[shard] for shard in own]
            self._windows = ShardWindows(own_parts, self._shard_count, batch_size, peers)
        turns = min(size * self._shard_count + shard for shard, size in enumerate(shard_sizes))
        self.steps_per_epoch = turns // batch_size
        self.dropped = sum(train_sizes) - self.steps_per_epoch * batch_size

        self._held_out = evaluation or train
        self.eval_identity = evaluation.identity if evaluation else None
        self._eval_starts = [0] * len(evaluation.sizes) if evaluation else train_sizes
        self.eval_samples = sum(self._held_out.sizes) - sum(self._eval_starts)
        if (evaluation or eval_fraction) and not self.eval_samples:
            raise DenseDemoError(
                f"{self._held_out.name} gives no sample to evaluate on. Raise --eval_fraction, "
                "or name a file with samples as --eval_filename."
            )

    def train_batch(self, epoch: int, step: int) -> Samples:
        shuffle = None if self._seed is None else (self._seed, epoch)
        if self._windows:
            return self._windows.batch(step, self.steps_per_epoch, shuffle)
        pieces: list[Samples] = []
        for shard in self._peers.shards_to_read(self._shard_count):
            start, stop = self._taken_from(shard, step), self._taken_from(shard, step + 1)
            mine = self._peers.share(stop - start, shard, self._shard_count)
            pieces += self._shards[shard].read(start + mine.start, start + mine.stop, shuffle)
        return concatenate(pieces or [self.schema.no_samples()])

    def training_labels(self) -> Iterator[Array]:
        for part in self._parts.values():
            file = part.file
            for rows in slices(part.start, part.stop, 1 << 18):
                labels = file.array("labels", rows).reshape(-1, len(self.schema.labels))
                yield labels[file.array("weights", rows) > 0] if self.schema.weights else labels
            file.close()

    @cached_property
    def reference(self) -> Reference:
        """It comes from stretches that are spread evenly over the files, and is no collective.

        Of shards it takes the first, which the first process has on any number of workers.
        """
        parts = [part for i, part in self._parts.items() if i == 0 or self._shard_count == 1]
        total, in_turn = sum(map(len, parts)), PartsInTurn(parts)
        length = max(min(_STRETCH, self.schema.samples_per_chunk() // 8), 8)
        stretches = []
        for start, end in pairwise(total * i // _STRETCHES for i in range(_STRETCHES + 1)):
            # Damage must not cost a checkpoint. Training reports it when it gets there.
            with suppress(DenseDemoError):
                pieces = list(in_turn.read(start, min(start + length, end)))
                stretches += [concatenate(pieces)] if pieces else []
        return reference_of(stretches, self.schema)

    def _taken_from(self, shard: int, steps: int) -> int:
        """Returns how many of a shard's samples an epoch's first steps use."""
        return len(range(shard, steps * self.batch_size, self._shard_count))

    def eval_batches(self, batch_size: int, with_ids: bool = False) -> Iterator[Samples]:
        parts, first, last = self._eval_share()
        in_turn = PartsInTurn(parts, with_ids)
        for rows in slices(first, last, max(1, batch_size // self._peers.count)):
            yield concatenate(list(in_turn.read(rows.start, rows.stop)))
        if first == last:
            yield self.schema.no_samples()

    def permuted_eval_batches(self, batch_size: int, stream: int) -> Iterator[Samples]:
        """Yields batches of the sizes of `eval_batches`, from one permutation of all files' samples."""
        parts, first, last = self._eval_share()
        in_turn, size = PartsInTurn(parts), max(1, batch_size // self._peers.count)
        # Any batch has samples of most files, so each file is opened once for many batches.
        window = size * max(1, 8 * self.schema.samples_per_chunk() // size)
        for rows in slices(first, last, window):
            samples = in_turn.take(
                permute(np.arange(rows.start, rows.stop), self.eval_samples, stream)
            )
            for batch in slices(0, rows.stop - rows.start, size):
                taken = np.arange(batch.start, batch.stop)
                yield {name: column.take(taken, axis=0) for name, column in samples.items()}
        if first == last:
            yield self.schema.no_samples()

    @property
    def evaluates_on_shards(self) -> bool:
        """Whether each process reads only some of the files that it evaluates on."""
        return self._held_out.interleaved

    def _eval_share(self) -> tuple[list[Part], int, int]:
        """Returns the parts to evaluate on, and the range of their samples that falls to this process."""
        held, peers = self._held_out, self._peers
        parts = {i: Part(f, i, self._eval_starts[i], f.samples) for i, f in held.files.items()}
        if not held.interleaved:
            share = peers.share(self.eval_samples)
            return list(parts.values()), share.start, share.stop
        # Shards are shared out as in training, so that no process needs another one.
        shards = len(held.sizes)
        mine = [parts[i] for i in peers.shards_to_read(shards)]
        first, last = (peers.share(len(p), p.position, shards) for p in (mine[0], mine[-1]))
        return mine, first.start, sum(map(len, mine[:-1])) + last.stop
