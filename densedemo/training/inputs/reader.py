"""The public reader: this process's batches of data files, as tensors, read ahead of the step."""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import GeneratorType

import keras
import tensorflow as tf

from densedemo.arrays import Nest
from densedemo.checkpoint.key_origins import KeyOrigins
from densedemo.data.batches.base import DEFAULT_NEGATIVES, Batches, Peers
from densedemo.data.batches.opening import open_batches, open_evaluation
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.embedding.context import current
from densedemo.errors import DenseDemoError, SharedError
from densedemo.files import local_path
from densedemo.models.spec import ModelSpec, spec_for
from densedemo.runtime import watchdog
from densedemo.training.inputs import key_checks
from densedemo.training.inputs.batches import OnDevices
from densedemo.training.inputs.logs import LogCopies
from densedemo.training.inputs.tensors import as_batch
from densedemo.training.labels import losses_for

_BYTES_AHEAD, _MOST_AHEAD = 2**23, 8  # how far the reader may get ahead, beyond one batch
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class BatchSource:
    """This process's batches as tensors. `Reader` is the one for files.

    `logs` holds the copies that the batches are read from, which may have kept further columns.
    """

    def __init__(self, batches: Batches, logs: LogCopies | None = None) -> None:
        self._logs = logs
        self.kept_columns = logs.kept_columns if logs and logs.has_logs else ()
        self.batches, self.schema = batches, batches.schema
        self.global_batch_size = batches.batch_size
        self.steps_per_epoch, self.dropped = batches.steps_per_epoch, batches.dropped
        self.eval_samples = batches.eval_samples

    def train(self, epochs: int = 1, *, steps: int | None = None, start: int = 0) -> Iterator[Nest]:
        """Yields the batches from step `start` to the end of `epochs`, or up to step `steps` if given."""
        end = epochs * self.steps_per_epoch if steps is None else steps
        batches = self.as_batches(self._train_samples(start, end))
        _origins().streams[batches] = self.schema
        return batches

    def train_on(self, devices: Sequence[str], start: int, end: int) -> Iterator[OnDevices]:
        """Yields batches for the runners, with each slice already on its device, in the file's key type."""
        samples = self._train_samples(start, end)
        return _read_ahead(
            OnDevices.of(as_batch(batch, self.schema, widen=False), devices) for batch in samples
        )

    def _train_samples(self, start: int, end: int) -> Iterator[Samples]:
        self.batches.check_trainable()
        if self.batches.leak and start < end:  # to evaluate alone, one file may be named as both
            raise SharedError(self.batches.leak)
        positions = (divmod(step, self.steps_per_epoch) for step in range(start, end))
        return (self.batches.train_batch(*position) for position in positions)

    def evaluation(self, batch_size: int | None = None) -> Iterator[Nest]:
        """Yields batches to give to `Trainer`. Between them the processes get every evaluation sample
        once.
        """
        samples = self.batches.eval_batches(batch_size or self.global_batch_size)
        return self.as_batches(samples)

    def keeping(self, columns: Sequence[str]) -> "BatchSource":
        """A collective that returns a source of the same evaluation samples, with these `kept_columns`.

        Only logs have further columns. Any other source returns itself.
        """
        return self

    def as_batches(self, samples: Iterator[Samples]) -> Iterator[Nest]:
        """Yields some of this source's samples as tensors, which a thread makes ahead."""
        tensors = _read_ahead(as_batch(batch, self.schema) for batch in samples)
        return key_checks.checked(
            tensors, self.batches, _origins(), current().keras.model_reading_data
        )

    @property
    def spec(self) -> ModelSpec:
        """The `ModelSpec` for building a model on this data."""
        return spec_for(self.schema, self.batches.statistics)

    @property
    def losses(self) -> dict[str, keras.losses.Loss]:
        """The loss of each label, for `Trainer`: cross-entropy on a logit, or a real label's squared
        error. That of a label which is sometimes unknown is the mean over the samples that have it.
        """
        return losses_for(self.schema.labels)


class Reader(BatchSource):
    """Every process makes one with the same arguments, and gets its slice of each global batch.

    A batch is `(x, y)`, or `(x, y, weights)` if the file has sample weights. `x` is a dict with each
    named feature: keys as int64 `[samples]`, lists and their weights ragged, numbers `[samples, 1]`, and
    vectors `[samples, length]`. If there is a group, "_group" has the users. `y` is float32 `[samples, 1]`:
    a dict of those with several labels, and None without any. A label that is unknown is NaN. Data that
    has such labels gives `weights` as a dict by label, with 0 for those.

    Where features go by place, `x` has "keys" (int64, `[samples, slots, nnz]`) and, if the file has
    them, "floats" and the ragged "list_0", "list_1" and so on. Of sequences, `x` has the ragged "history"
    and perhaps its "times", and `y` is the key of the next item.

    Args:
        files: names, globs or URLs, read one after another. A file that comes twice is refused.
        global_batch_size: by default the one the file was generated for, or 1536.
        shard_prefix: read the shards `<prefix><i>.file` instead of `files`.
        eval_files, eval_fraction: evaluate on these files, or on the last part of each file.
            Training leaves out what is evaluated on, also if `files` has it.
        shuffle: give each file a new order every epoch.
        eval_negatives: for interactions, the items that each held-out one is ranked against.
        features: a feature config for logs, as a TOML file or a dict like one. `files` and
            `eval_files` may then be logs or their folders, and give the batches that `convert table` would.
        where, eval_where: the rows of those logs to take, such as "date<=20220504". Without `eval_files`,
            `eval_where` picks from `files`.
        held_out: for sequences, whether to evaluate on the items for "validation", as is the default where
            the file has such, or for the "test".

    Attributes:
        schema: the columns (`features`, `numbers`, `labels`; and `slots`, `nnz`, `lists`, `floats`,
            `key_ranges`).
        global_batch_size, steps_per_epoch, eval_samples
        dropped: the samples of an epoch that fill no batch.

    Example:
        data = densedemo.Reader("day_*.file", 4096, eval_fraction=0.1, shuffle=True)
    """

    def __init__(
        self,
        files: Paths | None = None,
        global_batch_size: int | None = None,
        *,
        shard_prefix: str | None = None,
        eval_files: Paths | None = None,
        eval_fraction: float = 0.0,
        shuffle: bool = False,
        eval_negatives: int = DEFAULT_NEGATIVES,
        features: str | os.PathLike[str] | Mapping[str, object] | None = None,
        where: str | Sequence[str] | None = None,
        eval_where: str | Sequence[str] | None = None,
        held_out: str | None = None,
    ) -> None:
        context = current()
        comm = context.comm
        if (files is None) == (shard_prefix is None):
            raise DenseDemoError("give Reader either files or shard_prefix.")
        if shard_prefix:
            local_path(shard_prefix)  # Each worker has its own shards, which are not worth a copy.
        logs, training = LogCopies(comm, features), (_names(files), where)
        evaluated = _names(eval_files or (files if eval_where else None)), eval_where
        self._evaluated = features, evaluated if evaluated[0] else training, eval_fraction
        (train, name), (evaluation, eval_name) = logs.as_data_files(training, evaluated)
        batches = open_batches(
            train,
            shard_prefix,
            Peers(comm.process_index, comm.process_count, comm.gather),
            global_batch_size,
            eval_files=evaluation,
            eval_fraction=eval_fraction,
            shuffle=shuffle,
            seed=context.seed,
            eval_negatives=eval_negatives,
            held_out=held_out,
            names=(name, eval_name) if name else None,
            on_progress=watchdog.progressed,
        )
        batches.notes = [*logs.notes, *batches.notes]
        super().__init__(batches, logs)
        _origins().note_reader(batches)

    def keeping(self, columns: Sequence[str]) -> BatchSource:
        if not (columns and self._logs and self._logs.has_logs):
            return self
        comm, (features, selection, fraction) = current().comm, self._evaluated
        logs = LogCopies(comm, features, columns)
        (files, name), _ = logs.as_data_files(selection, ((), None))
        peers = Peers(comm.process_index, comm.process_count, comm.gather)
        return BatchSource(open_evaluation(files, name, peers, fraction), logs)


def _names(paths: Paths | None) -> list[str]:
    if not paths:
        return []
    return [
        os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)
    ]


def _read_ahead(batches: Iterator[Nest]) -> Iterator[Nest]:
    """Yields the same batches, while a thread makes the next ones.

    Small ones are made several at a time. A step pushes the reader's code out of the cache, and the first
    batch after it costs several times as much as each further one.
    """
    thread = ThreadPoolExecutor(1, "densedemo-reader")
    try:
        coming = deque([thread.submit(next, batches, None)])
        while (batch := coming.popleft().result()) is not None:
            if not coming:
                count = min(_BYTES_AHEAD // (_bytes_of(batch) + 1), _MOST_AHEAD) or 1
                coming += (thread.submit(next, batches, None) for _ in range(count))
            yield batch
    finally:
        thread.shutdown(cancel_futures=True)


def _bytes_of(batch: Nest) -> int:
    tensors = tf.nest.flatten(batch, expand_composites=True)
    return sum(t.dtype.size * t.shape.num_elements() for t in tensors if t is not None)


def check_keys(model: keras.Model, batches: Batches) -> None:
    """Refuses data whose keys do not suit the rows that the model was given. It is no collective."""
    key_checks.check_model(model, batches, _origins())


def schema_behind(data: object) -> Schema | None:
    """Returns the data's schema if it is what `Reader.train` has returned, and else None."""
    return _origins().streams.get(data) if isinstance(data, GeneratorType) else None


def _origins() -> KeyOrigins:
    return current().state_of(KeyOrigins)
