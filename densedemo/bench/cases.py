"""The cases of a suite: every list in a `[[case]]` table is an axis of a matrix.

This module needs only the standard library, because the GPU check reads a suite's cases too.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from densedemo.kernels.rules import DEFAULT_RULE

BUILT_IN_SUITES = Path(__file__).parent / "suites"


@dataclass(frozen=True)
class Program:
    """A module of `densedemo.bench` that times something. A peer's needs its `peer_library`.

    One that `uses_mpi` is started once for each worker.
    """

    module: str
    peer_library: str | None = None
    uses_mpi: bool = False


# A case's `runner` is one of those that train, which are listed with their default optimizers, ...
RUNNERS = {
    "run_tf": "adam",
    "run_sok_mirrored": DEFAULT_RULE,
    "run_sok_mpi": DEFAULT_RULE,
    "run_sok_horovod": DEFAULT_RULE,
    "run_ps": DEFAULT_RULE,
}
# ... or one of these.
PROGRAMS = {
    **dict.fromkeys(("native", "portable", "keras", "keras_xla"), Program("programs.embedding")),
    "pytorch": Program("peers.embedding", "torch"),
    "fbgemm": Program("peers.embedding", "fbgemm_gpu"),
    **dict.fromkeys(("stream", "save"), Program("programs.lifetime")),
    "cached": Program("programs.caches"),
    "torchrec": Program("peers.dlrm", "torchrec"),
    "padded": Program("peers.next_item", "torch"),
    **dict.fromkeys(("top_k", "product"), Program("programs.ranking", uses_mpi=True)),
    "matmuls": Program("programs.matmuls"),
    **dict.fromkeys(("convert", "pyarrow"), Program("programs.conversion")),
    **dict.fromkeys(
        ("signature", "grpc", "clients", "schedule", "external"), Program("programs.serving")
    ),
}


@dataclass(frozen=True)
class Case:
    """One thing to measure.

    Attributes:
        settings: its `runner`, its `workers` and the runner's flags.
        axes: the settings that tell it from the other cases of its name.
        data: the flags of gen-data for its data file, if it needs one.
        min, max: its limits, by the name of a figure.
    """

    name: str
    settings: dict[str, Any]
    axes: tuple[str, ...]
    data: dict[str, object] | None
    min: dict[str, float]
    max: dict[str, float]

    @property
    def runner(self) -> str:
        return str(self.settings.get("runner"))

    @property
    def peer_library(self) -> str | None:
        return PROGRAMS[self.runner].peer_library if self.runner in PROGRAMS else None

    @property
    def uses_mpi(self) -> bool:
        program = PROGRAMS.get(self.runner)
        under_mpiexec = program.uses_mpi if program else self.runner in ("run_tf", "run_sok_mpi")
        return under_mpiexec and self.workers > 1

    @property
    def workers(self) -> int:
        return int(self.settings.get("workers", self.settings.get("num_ps") or 1))

    @property
    def label(self) -> str:
        return f"{self.name}: {self.variant()}"

    def variant(self, omit: Collection[str] = ()) -> str:
        """Returns its runner, its axes and its optimizer, in words.

        The optimizer is always shown, because lazy and exact Adam are different work.
        """
        is_stock = self.settings.get("engine") == "nvidia" or self.settings.get("tf")
        default = "adam" if is_stock else RUNNERS.get(self.runner)
        words = {"runner": self.runner} | ({"optimizer": default} if default else {})
        for key, value in self.settings.items():
            if key == "optimizer" and value is not False:
                words[key] = str(value)
            elif key in self.axes and key != "runner" and value is not False:
                words[key] = key if value is True else f"{key}={value}"
        return " ".join(word for key, word in words.items() if key not in omit)

    def matches(self, selector: dict[str, object]) -> bool:
        """Returns whether it has all of these settings. One that it lacks counts as false."""
        known = {"name": self.name, "workers": self.workers} | self.settings
        return all(known.get(key, False) == value for key, value in selector.items())


def combinations(table: dict[str, object]) -> list[dict[str, object]]:
    """Returns a copy of `table` for every way to pick one item from each of its lists."""
    axes = [value if isinstance(value, list) else [value] for value in table.values()]
    return [dict(zip(table, values, strict=True)) for values in itertools.product(*axes)]


def expand(table: dict[str, Any]) -> list[Case]:
    """Returns the cases of one `[[case]]` table, into which the suite's defaults have been merged."""
    matrix = {k: v for k, v in table.items() if k not in ("name", "data", "min", "max")}
    axes = tuple(key for key, value in matrix.items() if isinstance(value, list))
    data = dict(table["data"]) if table.get("data") else None
    least = {name: float(limit) for name, limit in table.get("min", {}).items()}
    most = {name: float(limit) for name, limit in table.get("max", {}).items()}
    return [Case(str(table["name"]), row, axes, data, least, most) for row in combinations(matrix)]
