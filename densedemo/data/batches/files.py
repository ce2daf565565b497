"""The batches of data files whose samples are trained on as they are stored."""

from collections.abc import Iterator

from densedemo.arrays import Array
from densedemo.data.batches.base import Batches, Peers
from densedemo.data.batches.fileset import FileSet
from densedemo.data.batches.parts import Part, PartsInTurn, ShardWindows
from densedemo.data.compatibility import common_schema
from densedemo.data.samples import Samples, concatenate, slices
from densedemo.errors import DenseDemoError

_MOST_OPEN_SHARDS = 8  # a process with more reads them for many steps at once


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

    def _taken_from(self, shard: int, steps: int) -> int:
        """Returns how many of a shard's samples an epoch's first steps use."""
        return len(range(shard, steps * self.batch_size, self._shard_count))

    def eval_batches(self, batch_size: int) -> Iterator[Samples]:
        parts, first, last = self._eval_share()
        in_turn = PartsInTurn(parts)
        for rows in slices(first, last, max(1, batch_size // self._peers.count)):
            yield concatenate(list(in_turn.read(rows.start, rows.stop)))
        if first == last:
            yield self.schema.no_samples()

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
