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
# A case's `runner` is one of those that train, here with their default optimizers, ...
RUNNERS = {
    "run_tf": "adam",
    "run_sok_mirrored": DEFAULT_RULE,
    "run_sok_mpi": DEFAULT_RULE,
    "run_sok_horovod": DEFAULT_RULE,
    "run_ps": DEFAULT_RULE,
}
# ... or the name of something that a module of `programs` times.
PROGRAMS = {
    **dict.fromkeys(("native", "portable", "keras", "keras_xla"), "tf_embedding"),
    **dict.fromkeys(("pytorch", "fbgemm"), "torch_embedding"),
    **dict.fromkeys(("stream", "save"), "lifetime"),
    "torchrec": "torchrec_dlrm",
    "matmuls": "matmuls",
}


@dataclass(frozen=True)
class Case:
    name: str
    settings: dict[str, Any]  # `runner`, `workers` and flags
    axes: tuple[str, ...]  # the settings that tell it from the other cases of its name
    data: dict[str, Any] | None  # flags of gen-data
    min: dict[str, float]  # limits, by the name of a figure
    max: dict[str, float]

    @property
    def runner(self) -> str:
        return str(self.settings.get("runner"))

    @property
    def workers(self) -> int:
        return int(self.settings.get("workers", self.settings.get("num_ps") or 1))

    @property
    def label(self) -> str:
        return f"{self.name}: {self.variant()}"

    def variant(self, omit: Collection[str] = ()) -> str:
        """Its runner, its axes and always its optimizer: lazy and exact Adam are different work."""
        is_stock = self.settings.get("engine") == "nvidia" or self.settings.get("tf")
        default = "adam" if is_stock else RUNNERS.get(self.runner)
        words = {"runner": self.runner} | ({"optimizer": default} if default else {})
        for key, value in self.settings.items():
            if key == "optimizer" and value is not False:
                words[key] = str(value)
            elif key in self.axes and key != "runner" and value is not False:
                words[key] = key if value is True else f"{key}={value}"
        return " ".join(word for key, word in words.items() if key not in omit)

    def matches(self, selector: dict[str, Any]) -> bool:
        known = {"name": self.name, "workers": self.workers} | self.settings
        return all(known.get(key, False) == value for key, value in selector.items())


def combinations(table: dict[str, Any]) -> list[dict[str, Any]]:
    axes = [value if isinstance(value, list) else [value] for value in table.values()]
    return [dict(zip(table, values, strict=True)) for values in itertools.product(*axes)]


def expand(table: dict[str, Any]) -> list[Case]:
    """The cases of one `[[case]]` table, into which the suite's defaults have been merged."""
    matrix = {k: v for k, v in table.items() if k not in ("name", "data", "min", "max")}
    axes = tuple(key for key, value in matrix.items() if isinstance(value, list))
    data = dict(table["data"]) if table.get("data") else None
    limits = [{k: float(v) for k, v in table.get(side, {}).items()} for side in ("min", "max")]
    return [Case(str(table["name"]), each, axes, data, *limits) for each in combinations(matrix)]
