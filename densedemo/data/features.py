"""The parts of a schema: features with their key rules, numbers and labels.

A key rule is plain data. `converters/keys.py` applies it to a log, and `serving/preprocessing.py` to a
request, so a new kind of rule needs a case in each, and a field in `format/stored_schema.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from densedemo.arrays import Array
from densedemo.data.normalization import NEWEST_KEY_VERSION
from densedemo.data.samples import Bags
from densedemo.hashing import salt, signed


@dataclass(frozen=True)
class Hashed:
    """A key is FarmHash's Fingerprint64 of the salt followed by the normalised value.

    Attributes:
        salt: features with the same salt give an id the same key.
        version: the key version, which chooses the rules of `normalization.py`.
        buckets: if given, the hashes are folded into so many keys.
        slot: the place of a feature that goes by place. Each place has buckets of its own.
    """

    salt: str
    version: int = NEWEST_KEY_VERSION
    buckets: int | None = None
    slot: int | None = None

    @property
    def first_key(self) -> int:
        return (self.slot or 0) * (self.buckets or 0)

    @property
    def key_range(self) -> tuple[int, int] | None:
        return (self.first_key, self.first_key + self.buckets) if self.buckets else None

    def fold(self, hashes: Array) -> Array:
        """Returns the keys of these hashes."""
        return self.first_key + hashes % self.buckets if self.buckets else hashes


@dataclass(frozen=True)
class Hexadecimal:
    """Criteo's rule: a key is `slot × stride + (id + 1) mod stride`, and a blank id counts as -1."""

    slot: int
    buckets: int | None = None

    DIGITS = 8  # an id has at most so many

    @property
    def stride(self) -> int:
        return self.buckets or 2**40

    @property
    def key_range(self) -> tuple[int, int] | None:
        return (self.slot * self.stride, (self.slot + 1) * self.stride) if self.buckets else None


@dataclass(frozen=True)
class Bucketized:
    """A key is the bucket of a number: 0 for a blank, or else 1 + the count of edges at or below it."""

    edges: tuple[float, ...]

    @property
    def key_range(self) -> tuple[int, int]:
        return 0, len(self.edges) + 2


@dataclass(frozen=True)
class Renumbered:
    """A key is the place of an id in a sorted array, which files and checkpoints store by this name.

    Ids that are text have a `hashing`, and that array then has their hashes.
    """

    array: str
    hashing: Hashed | None = None

    @property
    def arrays(self) -> tuple[str, ...]:
        """The names of all that is stored. For text, the ids' lengths and bytes follow their hashes."""
        texts = f"{self.array}/lengths", f"{self.array}/text"
        return (self.array, *texts) if self.hashing else (self.array,)

    def texts_in(self, stored: Mapping[str, Array]) -> Bags:
        """Returns the UTF-8 of each key's id, given the `arrays` of ids that are text."""
        _, lengths, text = (stored[name] for name in self.arrays)
        return Bags(text, lengths)

    @property
    def key_range(self) -> None:
        """The range is unknown here, because it is the length of that array."""
        return None


@dataclass(frozen=True)
class Crossed:
    """A key is the Fingerprint64 of some int64s: the `seed`, and then one key of each member.

    Where members are lists, a sample has a key for each combination of their items.

    Attributes:
        members: the names of the features that it combines. Their keys count before any folding.
        salt, buckets: as for `Hashed`.
    """

    members: tuple[str, ...]
    salt: str = ""
    buckets: int | None = None

    MOST_KEYS = 2**14  # in one sample

    @property
    def seed(self) -> int:
        return signed(salt(self.salt))

    @property
    def key_range(self) -> tuple[int, int] | None:
        return (0, self.buckets) if self.buckets else None

    def fold(self, hashes: Array) -> Array:
        return hashes % self.buckets if self.buckets else hashes


KeyRule = Hashed | Hexadecimal | Bucketized | Renumbered | Crossed


@dataclass(frozen=True)
class ItemWeights:
    """A column with a weight for each item of a list. `column` is as for a `Feature`."""

    name: str
    column: str | None = None


class ItemTimes(ItemWeights):
    """A column with an integer time for each item of a list. It travels beside the list as weights do."""


@dataclass(frozen=True)
class Feature:
    """A column of keys: one for each sample, or a list of any length.

    Attributes:
        table: the name of the table that the built-in models look it up in.
        rule: how a value of the log becomes a key. None if the data came with its keys.
        column: the name or number that it had in the log, if that is not its name. It is "" for a
            feature that the converter made up, such as the history of a log of events.
        max_length, newest_first: a list is stored oldest first, and cut to its newest items.
        spaced: whether the list's header says that spaces separate its items.
        padding: the item that fills up the log's lists, and is left out before they are cut.
        weights: those of a list's items, if it has any.
    """

    name: str
    table: str
    is_list: bool = False
    rule: KeyRule | None = None
    column: str | None = None
    max_length: int | None = None
    newest_first: bool = False
    spaced: bool = False
    padding: str | None = None
    weights: ItemWeights | None = None

    @property
    def hashing(self) -> Hashed:
        """The rule of a feature that is known to be hashed, as every list in a log's columns is."""
        rule = self.rule.hashing if isinstance(self.rule, Renumbered) else self.rule
        assert isinstance(rule, Hashed)
        return rule

    @property
    def takes_integers(self) -> bool:
        """Whether its ids are integers, and not text."""
        return isinstance(self.rule, Renumbered) and not self.rule.hashing

    @property
    def is_cross(self) -> bool:
        return isinstance(self.rule, Crossed)

    @property
    def crossing(self) -> Crossed:
        """The rule of a feature that is known to be a cross."""
        assert isinstance(self.rule, Crossed)
        return self.rule

    @property
    def model_tables(self) -> tuple[str, str]:
        """The names of its tables in the built-in models: that of the vectors, and the wide part's."""
        return self.table, f"wide_{self.table}"

    def stored_lengths(self, lengths: Array) -> Array:
        """Returns how many items are kept of lists with these lengths."""
        return np.minimum(lengths.astype(np.int64), self.max_length) if self.max_length else lengths


@dataclass(frozen=True)
class Number:
    """A column of numbers, or of vectors of this `length`.

    With `log`, a value x is stored as sign(x) × log(1 + |x|).
    """

    name: str
    log: bool = False
    column: str | None = None
    length: int | None = None

    @property
    def width(self) -> int:
        return self.length or 1

    def as_stored(self, values: Array) -> Array:
        return np.sign(values) * np.log1p(np.abs(values)) if self.log else values

    def as_in_the_log(self, stored: Array) -> Array:
        """Returns stored values with their logarithm undone, which is right to about six digits."""
        return np.sign(stored) * np.expm1(np.abs(stored)) if self.log else stored


@dataclass(frozen=True)
class Label:
    """A column to learn. It holds 0 or 1, or any number if `is_real`, and NaN where it is unknown.

    One that `is_key` holds the key of a next item instead.
    """

    name: str
    is_real: bool = False
    column: str | None = None
    has_unknown: bool = False
    is_key: bool = False


Input = Feature | Number | ItemWeights
# By name, the mean and the standard deviation of a number, or those of each number of a vector.
Statistics = Mapping[str, Sequence[float] | Sequence[Sequence[float]]]
DEFAULT_LABEL = Label("label")
NEXT_ITEM = Label("next_item", is_key=True)
