"""Batches of (user, item) interactions: positives with drawn negatives, and ranking for evaluation.

The file holds the training pairs sorted by user and item, then each user's held-out pair.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from densedemo.arrays import Array
from densedemo.data.batches.base import Batches, Peers
from densedemo.data.features import DEFAULT_LABEL
from densedemo.data.format.datafile import DataFile
from densedemo.data.samples import Samples, slices
from densedemo.errors import DenseDemoError
from densedemo.hashing import permute, random_bits, salt

NEGATIVES = 4


class InteractionBatches(Batches):
    """Shuffled batches of a file's pairs, each pair with four negatives that are drawn anew every
    epoch.

    Before the shuffle, an epoch's sample 5p is pair p, and the next four are its negatives: items
    that the user has no training pair with. Every process keeps all pairs in memory, 8 bytes each.
    """

    def __init__(
        self, file: DataFile, batch_size: int, peers: Peers, seed: int, eval_negatives: int
    ) -> None:
        assert file.schema.key_ranges
        self.name = file.path
        self.notes = []
        self.schema = replace(file.schema, labels=(DEFAULT_LABEL,))
        self.batch_size, self._peers, self._seed = batch_size, peers, seed
        self.order = {"samples": file.content_id, "global_batch_size": batch_size, "seed": seed}
        self.raw_ids = file.raw_ids()
        (_, self._users), (_, self._items) = file.schema.key_ranges
        pairs = file.samples - self._users
        self._samples = pairs * (1 + NEGATIVES)
        self.steps_per_epoch, self.dropped = divmod(self._samples, batch_size)
        self._held_out = file.read(slice(pairs, file.samples))["keys"][:, 1, 0].astype(np.int64)

        # A pair's code is user × items + the count of the user's unseen items below its item.
        # Codes ascend, so that a binary search finds any user's n-th unseen item.
        self._pair_codes = np.empty(pairs, np.int64)
        self._starts = np.zeros(self._users + 1, np.int64)  # of each user's pairs
        for rows in slices(0, pairs, file.schema.samples_per_chunk()):
            users, items = file.read(rows)["keys"][:, :, 0].astype(np.int64).T
            self._starts[1:] += np.cumsum(np.bincount(users, minlength=self._users))
            seen_below = np.arange(rows.start, rows.stop) - self._starts[users]
            self._pair_codes[rows] = users * self._items + items - seen_below
        self._unseen = self._items - np.diff(self._starts)
        if self._unseen.min() < 2:
            raise DenseDemoError(
                f"a user in {file.path} has every item, so no negative can be drawn. Use more items."
            )
        fewest, most = int(self._unseen.min()) - 1, int(self._unseen.max()) - 1
        self.eval_group = 1 + min(eval_negatives, most)
        self.eval_samples = self._users * self.eval_group
        self._padded = fewest < min(eval_negatives, most)
        self.eval_identity = f"{eval_negatives} negatives"
        if fewest < eval_negatives:
            self.eval_identity += " at most"
            short = int((self._unseen <= eval_negatives).sum())
            self.notes.append(
                f"{short:,} of the {self._users:,} users in {file.path} have fewer than "
                f"{eval_negatives} unseen items, and are ranked among as few as {fewest + 1} "
                "candidates. That makes a hit easier."
            )

    def train_batch(self, epoch: int, step: int) -> Samples:
        share, first = self._peers.share(self.batch_size), step * self.batch_size
        order = salt(self._seed, epoch, "shuffle")
        samples = permute(first + np.arange(share.start, share.stop), self._samples, order)
        pairs, positive = samples // (1 + NEGATIVES), samples % (1 + NEGATIVES) == 0
        users, unseen_below = np.divmod(self._pair_codes[pairs], self._items)
        bits = random_bits(samples.astype(np.uint64), salt(self._seed, epoch, "negatives"))
        drawn = (bits >> np.uint64(1)).astype(np.int64) % self._unseen[users]
        own_items = unseen_below + pairs - self._starts[users]
        items = np.where(positive, own_items, self._unseen_item(users, drawn))
        return _samples(users, items, positive)

    def eval_batches(self, batch_size: int) -> Iterator[Samples]:
        """Yields a group for each user: the held-out item, and then distinct negatives.

        Where a user has too few unseen items for a whole group, the rest of it is padding of weight
        0.
        """
        index, count, group = self._peers.index, self._peers.count, self.eval_group
        first, last = self._users * index // count, self._users * (index + 1) // count
        step = max(1, batch_size // count // group)
        for start in range(first, max(last, first + 1), step):
            users = np.repeat(np.arange(start, min(start + step, last)), group)
            place, choices = np.arange(len(users)) % group, self._unseen[users] - 1
            streams = random_bits(users.astype(np.uint64), salt(self._seed, "evaluation"))
            drawn, held_out = permute(place % choices, choices, streams), self._held_out[users]
            items = self._unseen_item(users, drawn)
            items = np.where(items < held_out, items, self._unseen_item(users, drawn + 1))
            samples = _samples(users, np.where(place == 0, held_out, items), place == 0)
            weights = {"weights": (place <= choices).astype(np.float32)} if self._padded else {}
            yield samples | weights

    def _unseen_item(self, users: Array, numbers: Array) -> Array:
        """Returns each user's n-th item, from 0, among those that the user has no training pair with."""
        seen_below = np.searchsorted(self._pair_codes, users * self._items + numbers, "right")
        return numbers + seen_below - self._starts[users]


def _samples(users: Array, items: Array, positive: Array) -> Samples:
    return {"keys": np.stack([users, items], 1)[:, :, None], "labels": positive.astype(np.uint8)}
