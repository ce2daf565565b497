"""Reads a suite: a TOML file of cases, in which every list is an axis of a matrix."""

import itertools
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from densedemo.errors import DenseDemoError
from densedemo.training.config import RUNNERS

BUILT_IN = Path(__file__).parent / "suites"
# The program of each `runner` that is not one of the four.
PROGRAMS = {
    **dict.fromkeys(("native", "portable", "keras", "keras_xla"), "tf_embedding"),
    **dict.fromkeys(("pytorch", "fbgemm"), "torch_embedding"),
    "torchrec": "torchrec_dlrm",
    "matmuls": "matmuls",
}
FIGURES = (
    "samples_per_second",
    "steps_per_second",
    "latency_ms",
    "peak_rss_mb",
    "input_wait_share",
    "loss",
    "auc",
    "accuracy",
    "logloss",
    "hr_at_10",
    "ndcg_at_10",
)


@dataclass(frozen=True)
class Case:
    name: str
    settings: dict[str, Any]  # `runner`, `workers` and flags
    axes: tuple[str, ...]  # the settings that tell it from the other cases of its name
    data: dict[str, Any] | None  # flags of gen-data
    limits: dict[str, dict[str, float]]  # "min" and "max", by figure

    @property
    def runner(self) -> str:
        return str(self.settings["runner"])

    @property
    def workers(self) -> int:
        return int(self.settings.get("workers", 1))

    @property
    def label(self) -> str:
        """It always shows the optimizer, as lazy and exact Adam are different work."""
        shown: dict[str, Any] = (
            {"optimizer": RUNNERS[self.runner].default_optimizer} if self.runner in RUNNERS else {}
        )
        shown |= {"optimizer": "adam"} if self.settings.get("engine") == "nvidia" else {}
        shown |= {
            k: v
            for k, v in self.settings.items()
            if k in (*self.axes, "optimizer") and v is not False
        }
        shown.pop("runner", None)
        details = [
            v if k == "optimizer" else k if v is True else f"{k}={v}" for k, v in shown.items()
        ]
        return " ".join([f"{self.name}:", self.runner, *map(str, details)])

    def matches(self, selector: dict[str, Any]) -> bool:
        known = {"name": self.name, "workers": self.workers} | self.settings
        return all(known.get(key, False) == value for key, value in selector.items())


@dataclass(frozen=True)
class Ratio:
    """The speed of one case over that of the fastest of some others."""

    name: str
    of: dict[str, Any]
    over: dict[str, Any]
    target: float | None = None


@dataclass(frozen=True)
class Suite:
    name: str
    description: str
    repeats: int
    cases: list[Case]
    ratios: list[Ratio]


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def load_suite(name: str) -> Suite:
    path = BUILT_IN / f"{name}.toml" if name in built_in_names() else Path(name)
    if not path.is_file():
        raise DenseDemoError(
            f"{name} is no file and no suite. Choose {', '.join(built_in_names())}."
        )
    try:
        return _parse(path.stem, tomllib.loads(path.read_text("utf-8-sig")))
    except (ValueError, TypeError, AttributeError) as error:
        raise DenseDemoError(
            f"{path} is not a valid suite: {error}. See docs/benchmarks.md."
        ) from error


def _parse(name: str, fields: dict[str, Any]) -> Suite:
    if unknown := fields.keys() - {"description", "repeats", "defaults", "case", "ratio"}:
        raise ValueError(f"it has the unknown key {min(unknown)!r}")
    defaults, repeats = fields.get("defaults", {}), fields.get("repeats", 3)
    cases = [
        case
        for table in fields.get("case", [])
        for case in _expand({"name": name} | defaults | table)
    ]
    if not cases or type(repeats) is not int or repeats < 1:
        raise ValueError("it needs a [[case]], and repeats of 1 or more")
    labels = [case.label for case in cases]
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise ValueError(f"two cases are both {twice[0]!r}; give them different names")
    ratios = [
        Ratio(
            " ".join([table["name"], *map(str, shared.values())]),
            shared | table["of"],
            shared | table["over"],
            table.get("target"),
        )
        for table in fields.get("ratio", [])
        if _has_ratio_keys(table)
        for shared in _combinations(table.get("each", {}))
    ]
    for ratio in ratios:
        if [case.matches(ratio.of) for case in cases].count(True) != 1:
            raise ValueError(f"`of` must pick one case in the ratio {ratio.name!r}")
        if not any(case.matches(ratio.over) for case in cases):
            raise ValueError(f"`over` picks no case in the ratio {ratio.name!r}")
    return Suite(name, str(fields.get("description", "")), repeats, cases, ratios)


def _has_ratio_keys(table: dict[str, Any]) -> bool:
    if not {"name", "of", "over"} <= table.keys() <= {"name", "of", "over", "each", "target"}:
        raise ValueError("a ratio has name, of and over, and may have each and target")
    float(table.get("target", 0))
    return True


def _combinations(table: dict[str, Any]) -> list[dict[str, Any]]:
    axes = [value if isinstance(value, list) else [value] for value in table.values()]
    return [dict(zip(table, values, strict=True)) for values in itertools.product(*axes)]


def _expand(table: dict[str, Any]) -> list[Case]:
    name, data = str(table.pop("name")), table.pop("data", None)
    limits = {
        side: {k: float(v) for k, v in table.pop(side, {}).items()} for side in ("min", "max")
    }
    if unknown := (limits["min"] | limits["max"]).keys() - set(FIGURES):
        raise ValueError(f"{min(unknown)!r} is not one of the figures {', '.join(FIGURES)}")
    axes = tuple(key for key, value in table.items() if isinstance(value, list))
    cases = [
        Case(name, settings, axes, data and dict(data), limits) for settings in _combinations(table)
    ]
    for case in cases:
        if case.settings.get("runner") not in (*RUNNERS, *PROGRAMS):
            raise ValueError(
                f"the runner of {name!r} must be one of {', '.join((*RUNNERS, *PROGRAMS))}"
            )
        if case.workers < 1 or (case.workers > 1 and case.runner not in (*RUNNERS, "torchrec")):
            raise ValueError(f"{case.runner} cannot have {case.workers} workers")
    return cases
