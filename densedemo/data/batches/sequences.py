"""Batches of users' sequences: their histories for training, and their held-out items for evaluation."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from densedemo.arrays import Array
from densedemo.data.batches.base import Batches, Peers
from densedemo.data.features import NEXT_ITEM
from densedemo.data.format.datafile import DataFile
from densedemo.data.renumbering import UNKNOWN, keys_among, renumbered
from densedemo.data.samples import Bags, Samples, slices
from densedemo.data.schema import TIMES
from densedemo.errors import DenseDemoError
from densedemo.hashing import permute, salt

SEQUENCES_IN_A_BATCH = 128  # by default
# How far from the end of a sequence each kind of held-out item is.
HELD_OUT = {"test": 1, "validation": 2}


class SequenceBatches(Batches):
    """Shuffled batches of a file's users. Every process keeps up to 16 bytes for each user in memory.

    A training sample has a user's newest items before the held-out ones: one more than `max_length`, since
    the oldest is only an input and the newest only a target. An evaluation sample has all items before
    the held-out one, which is its label.

    Args:
        held_out: the item to evaluate on. By default that is the one for validation, if the file has such.
    """

    def __init__(
        self, file: DataFile, batch_size: int, peers: Peers, seed: int, held_out: str | None = None
    ) -> None:
        self.name, self._file = file.path, file
        self.schema = replace(file.schema, labels=(NEXT_ITEM,))
        self.batch_size, self._peers, self._seed = batch_size, peers, seed
        self._untrained = file.schema.source["held_out"]
        self.order = {
            "samples": file.content_id,
            "global_batch_size": batch_size,
            "seed": seed,
            "held_out": self._untrained,
        }
        self.raw_ids = file.raw_ids()
        kinds = [kind for kind, place in HELD_OUT.items() if place <= self._untrained]
        self.eval_identity = held_out = held_out or kinds[-1]
        if held_out not in kinds:
            raise DenseDemoError(
                f"{file.path} holds out items for {' and '.join(kinds)}, and not for {held_out}. "
                "`convert sequences --validation` holds out both."
            )
        self._from_end = HELD_OUT[held_out]
        self.notes = []
        if held_out == "validation":
            self.notes.append(
                "Evaluation is on the items for validation. `densedemo evaluate` takes those for the test."
            )
        lengths = np.diff(file.array("list_0/ends"), prepend=0)
        self._trained = np.flatnonzero(lengths >= self._untrained + 2)
        self._evaluated = np.flatnonzero(lengths > self._from_end)
        self.steps_per_epoch, self.dropped = divmod(len(self._trained), batch_size)
        self.eval_samples = len(self._evaluated)
        self._keys: Array | None = None

    def evaluate_as(self, raw_ids: Mapping[str, Array]) -> None:
        """Gives evaluation the keys of another file's items. A held-out item that it lacks is a miss."""
        self._keys, self.raw_ids = keys_among(raw_ids, self.raw_ids), raw_ids
        if (self._keys == UNKNOWN).all():
            raise DenseDemoError(f"the model knows none of the items of {self.name}. Check --item.")

    def train_batch(self, epoch: int, step: int) -> Samples:
        share, first = self._peers.share(self.batch_size), step * self.batch_size
        order = salt(self._seed, epoch, "shuffle")
        places = permute(first + np.arange(share.start, share.stop), len(self._trained), order)
        stored = self._file.read(self._trained[places])
        return _cut(stored, self._untrained, self.schema.max_length + 1, self._untrained + 1)

    def eval_batches(self, batch_size: int, with_ids: bool = False) -> Iterator[Samples]:
        share = self._peers.share(self.eval_samples)
        for rows in slices(share.start, share.stop, max(1, batch_size // self._peers.count)):
            stored = self._file.read(self._evaluated[rows], with_ids)
            samples = _cut(stored, self._from_end, None, self._from_end)
            yield samples if self._keys is None else renumbered(samples, self._keys)
        if not share:
            yield self.schema.no_samples()


def _cut(stored: Samples, hidden: int, longest: int | None, label: int) -> Samples:
    """Returns users without their last `hidden` items. The `label` counts from their last item, as 1."""
    history: Bags = stored["list_0"]
    labels = history.keys[np.cumsum(history.lengths) - label].astype(np.int64)
    lists = {
        name: stored[name].newest(longest, hidden) for name in ("list_0", TIMES) if name in stored
    }
    return stored | lists | {"labels": labels[:, np.newaxis]}
