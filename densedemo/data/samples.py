"""A run of samples in memory: named columns, each with one entry per sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Bags:
    """A variable-length slot: `lengths[i]` consecutive `keys` belong to sample i."""

    keys: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, keep: np.ndarray) -> "Bags":
        """The bags where the boolean mask `keep` is set."""
        return Bags(self.keys[np.repeat(keep, self.lengths)], self.lengths[keep])


# "keys" always; "floats", "labels" and "weights" (arrays) and "list_<i>" (Bags) where present.
# On the way to a file, also "ids": Bags of UTF-8 bytes.
Samples = dict[str, Any]


def concatenate(parts: Sequence[Samples]) -> Samples:
    if len(parts) == 1:
        return parts[0]
    joined: Samples = {}
    for name, first in parts[0].items():
        columns = [part[name] for part in parts]
        if isinstance(first, Bags):
            joined[name] = Bags(
                np.concatenate([bags.keys for bags in columns]),
                np.concatenate([bags.lengths for bags in columns]),
            )
        else:
            joined[name] = np.concatenate(columns)
    return joined
