"""What is timed, and its inputs."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from densedemo.bench import cases
from densedemo.bench.programs import workloads


@dataclass(frozen=True)
class Workload:
    name: str
    rows: tuple[int, ...]  # of each table
    width: int
    keys: int  # of each table
    optimizer: str | None  # None: the forward pass alone
    distribution: str = "uniform"  # as in `bench embedding`, or "power": exponent 1.05, scattered
    bag: int = 0
    growing: bool = False
    cached: float = 0  # the share of the rows that a cache on the GPU holds, over host memory
    published: str = ""  # by others, on an H100
    target_ms: float | None = None  # on an H100
    target_ratio: float | None = None  # of our speed to PyTorch's

    @property
    def batches(self) -> int:
        """How many different batches take turns. A cache must have forgotten one before it comes again."""
        return 20 if self.cached else workloads.KEY_BATCHES

    def for_the_emulator(self) -> "Workload":
        keys = min(self.keys, 2000 // len(self.rows))
        return replace(self, rows=tuple(min(rows, 3000) for rows in self.rows), keys=keys)

    def inputs(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Returns batches of keys [tables, keys], and the gradient of the outputs [tables, bags, width]."""
        if self.distribution != "power":
            bag = self.bag or 1
            work = workloads.Workload(
                self.rows, (bag,), self.keys // bag, self.width, self.distribution
            )
            keys, gradient = work.inputs()
            return [batch.reshape(1, -1) for (batch,) in keys], gradient[np.newaxis]
        random, shape = np.random.default_rng(0), (self.batches, self.keys)

        def draw(rows: int) -> np.ndarray:
            cumulative = np.cumsum(np.arange(1, rows + 1) ** -1.05)
            ranks = np.searchsorted(cumulative, random.random(shape) * cumulative[-1])
            return random.permutation(rows)[ranks]

        batches = np.stack([draw(rows) for rows in self.rows], axis=1)
        gradient = random.random((len(self.rows), self.keys, self.width), np.float32)
        return list(batches), (gradient - np.float32(0.5)) / 64


def all_workloads() -> list[Workload]:
    ten = Workload("ten tables: sgd", (1_000_000,) * 10, 128, 100_000, "sgd", "power")
    lookups = 2**23
    find = Workload("forward only, growing", (100_000_000,), 8, lookups, None, growing=True)
    criteo = Workload(
        "Criteo's 26 tables: sgd", workloads.CRITEO_ROWS, 32, 8192, "sgd", "power", target_ratio=3
    )
    return [
        replace(ten, target_ms=0.9, published="FBGEMM 0.96 ms; DynamicEmb 1.58"),
        replace(
            ten,
            name="ten tables, a tenth cached: sgd",
            cached=0.1,
            published="FBGEMM 4.2 to 13.6 ms; DynamicEmb 10.5 to 35.3",
        ),
        replace(ten, name="ten tables, growing: sgd", growing=True, target_ms=1.2),
        replace(find, target_ms=1000 * lookups / 4e9),
        criteo,
        replace(criteo, name="Criteo's 26 tables: rowwise_adagrad", optimizer="rowwise_adagrad"),
        *_of_the_embedding_suite(),
    ]


def named(texts: Sequence[str]) -> list[Workload]:
    """Returns the workloads with any of these texts in their names, or without texts all of them."""
    return [work for work in all_workloads() if any(text in work.name for text in texts or [""])]


def _of_the_embedding_suite() -> list[Workload]:
    """Returns the workloads of one table that `densedemo bench embedding` gives the native kernels."""
    suite = tomllib.loads((cases.BUILT_IN_SUITES / "embedding.toml").read_text("utf-8"))
    found = []
    for case in (c for table in suite["case"] for c in cases.expand(suite["defaults"] | table)):
        if case.runner == "native" and "tables" not in case.settings:
            name = f"{case.name}: {case.variant(omit=['runner'])}"
            fields = {k: v for k, v in case.settings.items() if k not in ("runner", "steps")}
            fields["rows"] = (fields["rows"],)
            target_ms = 1.0 if (case.name, fields["optimizer"]) == ("tutorial", "adam") else None
            found.append(Workload(name, **fields, target_ms=target_ms, target_ratio=3))
    return found
