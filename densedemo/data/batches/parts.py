"""Reads the samples of many files, at a cost and with open files that do not grow with their number."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from densedemo.arrays import Array
from densedemo.data.batches.base import Peers
from densedemo.data.format.datafile import DataFile, Rows
from densedemo.data.samples import Samples, concatenate, ranges, slices
from densedemo.hashing import permute, salt

Shuffle = tuple[int, int] | None  # the seed and the epoch

_WINDOW_BYTES = 64 << 20
_WINDOW_ROWS_OF_A_SHARD = 2048  # beyond these, opening a shard costs little beside reading it
_WINDOW_GROWTH = 8
_INDEX_BYTES = 32  # for each row of a window, while it is read
_PERMUTED_AT_ONCE = 1 << 14
_PERMUTED_ALONE = 1 << 10  # from so many rows of each shard on, a call for each is faster


@dataclass(frozen=True)
class Part:
    """Samples `start` to `stop` of the file at `position` in its set."""

    file: DataFile
    position: int
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def stream(self, shuffle: tuple[int, int]) -> int:
        """Returns the random stream that orders its samples in this epoch."""
        return salt(*shuffle, self.position, "shuffle")

    def shuffled(self, low: int, high: int, shuffle: tuple[int, int]) -> Array:
        """Returns where samples `low` to `high` of this epoch's order lie in the part."""
        return permute(np.arange(low, high), len(self), self.stream(shuffle))


class PartsInTurn:
    """Parts laid end to end. Of several, only the one that is being read stays open."""

    def __init__(self, parts: Sequence[Part], with_ids: bool = False) -> None:
        self._with_ids = with_ids
        self._parts, self._starts = parts, list(accumulate(map(len, parts), initial=0))
        self._open: DataFile | None = None

    def read(self, start: int, stop: int, shuffle: Shuffle = None) -> Iterator[Samples]:
        """Yields samples `start` to `stop` of all parts, in a piece for each part that they lie in."""
        while start < stop:
            number = bisect_right(self._starts, start) - 1
            part, offset = self._parts[number], self._starts[number]
            low, high = start - offset, min(stop - offset, len(part))
            if self._open and self._open is not part.file:
                self._open.close()
            self._open = part.file
            if shuffle:
                yield part.file.read(part.start + part.shuffled(low, high, shuffle), self._with_ids)
            else:
                yield part.file.read(slice(part.start + low, part.start + high), self._with_ids)
            if high == len(part) and len(self._parts) > 1:
                part.file.close()
            start = offset + high

    def take(self, places: Array) -> Samples:
        """Returns the samples at these places, of which there must be some."""
        order, pieces = np.argsort(places), []
        by_part = np.split(places[order], np.searchsorted(places[order], self._starts[1:-1]))
        for part, offset, own in zip(self._parts, self._starts, by_part, strict=False):
            if len(own):
                pieces.append(part.file.read(part.start + own - offset, self._with_ids))
                part.file.close()
        back = np.argsort(order)
        return {name: column.take(back, axis=0) for name, column in concatenate(pieces).items()}


@dataclass(frozen=True)
class _Window:
    """What some shards give to consecutive steps, one shard after another."""

    shuffle: Shuffle
    steps: range
    samples: Samples
    origins: Array  # for each shard, the row at which its sample 0 would lie


class ShardWindows:
    """A process's slices of the batches of many shards.

    Each shard gives a batch only a few samples, and a read costs as much for few as for a thousand.
    So the samples of many steps, a window, are read at once, and each shard is closed again. Windows
    start with one step and grow while steps come in order, which keeps a stray batch cheap.
    """

    def __init__(self, parts: Sequence[Part], count: int, batch_size: int, peers: Peers) -> None:
        """`parts` are those of the `count` shards that this process reads."""
        self._parts, self._count, self._batch_size = parts, count, batch_size
        self._shards, self._processes = np.array([part.position for part in parts]), peers.count
        self._edges = peers.edges(self._shards, count)
        files = [part.file for part in parts]
        row_bytes = sum(f.sample_bytes for f in files) / max(sum(f.samples for f in files), 1)
        rows = min(_WINDOW_BYTES / (row_bytes + _INDEX_BYTES), _WINDOW_ROWS_OF_A_SHARD * len(parts))
        self._most_steps = max(1, int(rows * count / (len(parts) * batch_size)))
        self._window: _Window | None = None

    def batch(self, step: int, steps_per_epoch: int, shuffle: Shuffle) -> Samples:
        """Returns this process's slice of one batch, and reads another window if it must."""
        window = self._window
        if not (window and window.shuffle == shuffle and step in window.steps):
            follows = window and step == window.steps.stop % steps_per_epoch
            length = _WINDOW_GROWTH * len(window.steps) if window and follows else 1
            stop = min(step + min(length, self._most_steps), steps_per_epoch)
            window = self._window = None  # its memory is free before the next is read
            window = self._window = self._read(range(step, stop), shuffle)
        starts = self._taken(step)
        first, last = ((self._taken(step + 1) - starts) * e // self._processes for e in self._edges)
        rows = ranges(window.origins + starts + first, last - first)
        return {name: column.take(rows, axis=0) for name, column in window.samples.items()}

    def _taken(self, steps: int) -> Array:
        """Returns how many samples of each shard an epoch's first steps use."""
        return -((self._shards - steps * self._batch_size) // self._count)

    def _read(self, steps: range, shuffle: Shuffle) -> _Window:
        starts = self._taken(steps.start)
        lengths = self._taken(steps.stop) - starts
        offsets = np.cumsum(lengths) - lengths
        places = self._shuffled(starts, lengths, shuffle) if shuffle else None
        pieces = []
        for i in np.flatnonzero(lengths).tolist():
            part, start, length = self._parts[i], int(starts[i]), int(lengths[i])
            rows: Rows = slice(part.start + start, part.start + start + length)
            if places is not None:
                rows = part.start + places[offsets[i] :][:length]
            pieces.append(part.file.read(rows))
            part.file.close()
        samples = concatenate(pieces or [self._parts[0].file.schema.no_samples()])
        return _Window(shuffle, steps, samples, offsets - starts)

    def _shuffled(self, starts: Array, lengths: Array, shuffle: tuple[int, int]) -> Array:
        """Returns where these ranges of the shards' shuffled samples lie in their parts."""
        if lengths.min() >= _PERMUTED_ALONE:
            shards = zip(self._parts, starts, starts + lengths, strict=True)
            return np.concatenate([part.shuffled(low, high, shuffle) for part, low, high in shards])
        places = ranges(starts, lengths)
        owners = np.repeat(np.arange(len(lengths)), lengths)
        sizes = np.array([len(part) for part in self._parts])
        streams = np.array([part.stream(shuffle) for part in self._parts], np.uint64)
        for some in slices(0, len(places), _PERMUTED_AT_ONCE):
            places[some] = permute(places[some], sizes[owners[some]], streams[owners[some]])
        return places
