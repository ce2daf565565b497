"""What the kernels know of a table."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

from densedemo.hashing import initial_unit, signed

DTYPES = ("float32", "float16", "bfloat16")  # in the order of `Storage` in csrc/common/core.h


class TableShape(Protocol):
    """All that routing a table's keys takes. Both `densedemo.Table` and `TableSpec` have it.

    Two requests are for the same table only if they name the same object.
    """

    @property
    def width(self) -> int: ...

    @property
    def fixed_keys(self) -> range:
        """The keys of a fixed table. It is empty if the table grows."""

    @property
    def valid_keys(self) -> tuple[int, int]:
        """The lowest and the highest key that the table takes."""


# The caller's own class of tables, which requests and routings hand back unchanged.
if TYPE_CHECKING:
    import typing_extensions  # for the default; `make gpu-check` must run without this package

    TableT = typing_extensions.TypeVar(
        "TableT", bound=TableShape, default=TableShape, covariant=True
    )
else:
    TableT = TypeVar("TableT")


@dataclass(frozen=True, eq=False)
class TableSpec:
    """All that storing a table's rows takes.

    Shards hold this in place of the user's table, so that they can be freed together with it.
    """

    name: str
    width: int
    _: KW_ONLY
    rows: int = 0  # of a fixed table; 0 if it grows
    first_key: int = 0
    max_rows_per_worker: int | None = None
    dtype: str = "float32"
    seed: int = 0  # unsigned; the stream of the initial values
    init_scale: float = 0.05
    normal: bool = False  # whether the initial values are bell-shaped, and not uniform
    admit_after: int = 0  # at least 1 if the table has lifetimes
    expire_after: int = 0  # 0 for never
    evicts_by_count: bool = False  # otherwise the keys that were seen longest ago go first

    @property
    def fixed_keys(self) -> range:
        return range(self.first_key, self.first_key + self.rows)

    @property
    def valid_keys(self) -> tuple[int, int]:
        return (self.first_key, self.fixed_keys[-1]) if self.rows else (-(2**63), 2**63 - 1)

    @property
    def has_lifetimes(self) -> bool:
        """Whether its keys are admitted, expire or are evicted."""
        return self.admit_after > 0

    @property
    def admits(self) -> bool:
        """Whether its keys wait for their rows."""
        return self.admit_after > 1

    @property
    def value_bytes(self) -> int:
        """The memory of a row's values, which are stored in whole words of four bytes."""
        return 4 * (self.width if self.dtype == "float32" else (self.width + 1) // 2)

    @property
    def signed_seed(self) -> int:
        return signed(self.seed)

    @property
    def unit(self) -> float:
        """The step between the possible initial values."""
        return initial_unit(self.init_scale, self.normal)
