"""The largest sizes that are accepted. They lie far above those of real jobs, and catch typing mistakes.

Past them a job would seem to hang, or would fill the memory before it could be refused.
"""

from dataclasses import dataclass

from densedemo.errors import DenseDemoError


@dataclass(frozen=True)
class Limit:
    """The `most` that is accepted of something, and the words for what is counted."""

    most: int
    of: str

    def check(self, value: int, source: str) -> None:
        """Refuses a value above the limit. `source` names the flag or argument that gave it."""
        if value > self.most:
            raise DenseDemoError(
                f"{source} asks for {value:,} {self.of}, and the limit is {self.most:,}. Lower it."
            )

    def check_count(self, value: int, source: str) -> None:
        """Also refuses what is no whole number above 0, for an argument that no parser has read."""
        if not hasattr(value, "__index__") or value < 1:
            raise DenseDemoError(f"{source} must be a whole number above 0, not {value!r}.")
        self.check(value, source)


WIDTH = Limit(2**16, "values in a vector")
UNITS = Limit(2**20, "units in a layer")
LAYERS = Limit(800, "layers")  # Keras walks a model by recursion, which ends near 1,000.
CROSSES = Limit(100, "cross layers")
BLOCKS = Limit(100, "blocks")
EXPERTS = Limit(2**8, "experts")
TABLES = Limit(2**11, "tables")

SLOTS = Limit(2**16, "slots")
NNZ = Limit(2**16, "keys in a slot")
FLOATS = Limit(2**16, "float features")
SAMPLE_KEYS = Limit(2**20, "keys in a sample")
BATCH = Limit(2**24, "samples in a batch")
NEGATIVES = Limit(2**20, "negatives for each user")
TOP_K = Limit(2**16, "best rows for each query")
SLICES = Limit(2**10, "slices of a column")
SHARDS = Limit(2**14, "shards")
NAMES = Limit(2**16, "names from the braces of a pattern")
NESTING = Limit(200, "levels of nesting")  # Python copies and prints such values by recursion.

DEVICES = Limit(128, "devices in one process")
WORKERS = Limit(2**16, "workers")
THREADS = Limit(2**11, "threads")

SUITE_BYTES = Limit(2**20, "bytes of a suite")
CASES = Limit(2**12, "cases and ratios")


def check_nesting(value: object) -> None:
    """Raises ValueError if the lists and dicts of a JSON value lie too deep within each other."""
    level = [value]
    for _ in range(NESTING.most + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise ValueError(f"it passes the limit of {NESTING.most} {NESTING.of}")
