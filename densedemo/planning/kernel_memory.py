"""The memory that each set of kernels takes beyond the rows themselves, for `densedemo plan`."""

from densedemo.embedding.table import Table

# Of a growing table's row. Native: its key, and slots of 12 bytes in an index that is 54% to 75%
# full. CUDA: its key, and slots of 8 bytes in one that is a third to half full.
INDEX_BYTES = {"native": 28, "portable": 48, "cuda": 32}
_CUDA_BYTES_PER_KEY = 48  # its row, twice; the two buffers of the sort; and the runs


MARK_BYTES = 8  # of a row that comes and goes, or whose changes are saved as deltas


def bookkeeping_bytes(kernels: str, table: Table, deltas: bool = False) -> int:
    """What a row takes beside its values and state."""
    return INDEX_BYTES[kernels] * (not table.rows) + MARK_BYTES * (deltas or table.has_lifetimes)


def waiting_key_bytes(kernels: str) -> int:
    return INDEX_BYTES[kernels] + MARK_BYTES + 4


def rows_held(kernels: str, table: Table, rows: int, keys: int) -> int:
    """The rows that a growing shard has memory for, if it has `rows` and gets `keys` keys a step."""
    if kernels == "cuda":  # any key of a step may be new, and the last chunk is partly spare
        rows = (rows + keys) * 17 // 16
    elif kernels == "portable":  # it grows by half
        rows = rows * 3 // 2
    return min(rows, table.max_rows_per_worker or rows)


def working_bytes(kernels: str, table: Table, keys: int, shard_bytes: int) -> int:
    """What a step of so many keys takes for a while, on a shard whose rows and state are so large."""
    if kernels == "cuda":  # the partial sums of long runs are a sixteenth of the gradients
        return keys * (_CUDA_BYTES_PER_KEY + table.width // 4)
    return shard_bytes if kernels == "portable" and not table.rows else 0  # it is copied to grow
