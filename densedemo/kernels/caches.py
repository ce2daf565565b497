"""What the kernels know of a table's cache, and what they count of it."""

from dataclasses import dataclass
from typing import NamedTuple

SLOT_BYTES = 16  # A cached row takes these beside its values and state: its key, and its marks.
ID_BYTES = 4  # Any row takes these of the kernels' own memory.
ROW_BYTES_BESIDE_A_DISK = 3 * ID_BYTES  # of memory: its id, its slot and its place in the file
RECORD_HEADER_BYTES = 8  # on a disk


@dataclass(frozen=True)
class CacheSpec:
    """Says that only some of a shard's rows are in the kernels' own memory, and where the others are.

    Attributes:
        number: shards with the same number share the sizes below.
        size: the bytes in the kernels' own memory. 0 stands for those of each latest batch.
        host_size: the bytes of a second cache, between a GPU and a disk.
        folder: on the disk. It is empty if a GPU's other rows are all in host memory.
    """

    number: int
    size: int
    host_size: int = 0
    folder: str = ""


class CacheTraffic(NamedTuple):
    """Sums over some calls of a shard or a table."""

    misses: int = 0  # the distinct rows of training steps that the cache did not have
    fetched_bytes: int = 0
    written_back_bytes: int = 0
    disk_read_bytes: int = 0  # in whole sectors, and with those of cleaning the file
    disk_written_bytes: int = 0
