"""The mean and standard deviation of each named number, over all the training samples.

The samples are cut into segments that depend on the data alone. Each process summarises some, and all
merge the summaries in one order, so the result is the same, bit for bit, on any number of processes.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import chain
from typing import NamedTuple

import numpy as np

from densedemo.arrays import Array
from densedemo.data.batches.base import Peers
from densedemo.data.batches.fileset import FileSet
from densedemo.data.features import Statistics
from densedemo.data.samples import slices

_SEGMENTS = (
    1024  # at most, and one more for each file. Wide vectors have fewer, since all are exchanged.
)
_VALUES_AT_ONCE = 1 << 17


class _Moments(NamedTuple):
    """A summary of some rows, with an entry for each number."""

    samples: int
    mean: Array
    squares: Array  # the sum of squared distances from the mean

    @classmethod
    def of(cls, rows: Array) -> "_Moments":
        columns = np.array(rows.T, np.float64, order="C")
        mean = columns.mean(axis=1)
        columns -= mean[:, None]
        return cls(len(rows), mean, np.square(columns, out=columns).sum(axis=1))

    def merged(self, other: "_Moments") -> "_Moments":
        """Returns the summary of both, by Chan, Golub and LeVeque, which loses no digits to a large mean."""
        samples, gap = self.samples + other.samples, other.mean - self.mean
        share = other.samples / samples
        squares = self.squares + other.squares + gap**2 * (self.samples * share)
        return _Moments(samples, self.mean + gap * share, squares)


def number_statistics(
    train: FileSet, eval_fraction: float, peers: Peers, on_progress: Callable[[], object]
) -> Statistics:
    """Returns each number's mean and standard deviation, and a list of each for a vector.

    All processes call this together. A number that never varies gets its own size in place of a deviation
    of 0.
    """
    rows_at_once = max(1, _VALUES_AT_ONCE // train.schema.floats)

    def summarise(position: int, segment: slice) -> tuple[int, list[float], list[float]]:
        file, chunks = train.files[position], slices(segment.start, segment.stop, rows_at_once)

        def read(rows: slice) -> _Moments:
            on_progress()
            return _Moments.of(file.array("floats", rows))

        moments = reduce(_Moments.merged, map(read, chunks))
        file.close()
        return moments.samples, moments.mean.tolist(), moments.squares.tolist()

    own = _own_segments(train, train.training_sizes(eval_fraction), rows_at_once, peers)
    summaries = chain(*peers.gather(lambda: [summarise(*segment) for segment in own]))
    parts = [_Moments(n, np.array(mean), np.array(squares)) for n, mean, squares in summaries]
    if not parts:
        return {}
    total = reduce(_Moments.merged, parts)
    deviations = np.sqrt(total.squares / total.samples)
    varies = deviations >= np.finfo(np.float32).tiny  # a model divides by it in float32
    scales = np.where(varies, deviations, np.maximum(np.abs(total.mean), 1.0))
    statistics = {}
    for number, place in zip(train.schema.numbers, train.schema.float_places.values(), strict=True):
        index = place if number.length else place.start
        statistics[number.name] = [total.mean[index].tolist(), scales[index].tolist()]
    return statistics


def _own_segments(
    train: FileSet, sizes: list[int], least_rows: int, peers: Peers
) -> Iterator[tuple[int, slice]]:
    """Yields this process's segments, as a file's position and its rows.

    The segments of all processes, one process after another, are in the order of the files.
    """
    rows = max(least_rows, -(-sum(sizes) // min(_SEGMENTS, least_rows)))
    by_file = [[(i, part) for part in slices(0, size, rows)] for i, size in enumerate(sizes)]
    groups = by_file if train.interleaved else [list(chain(*by_file))]
    for shard in peers.shards_to_read(len(groups)):
        for number in peers.share(len(groups[shard]), shard, len(groups)):
            yield groups[shard][number]
