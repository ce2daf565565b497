"""Reads a suite, a TOML file of cases and of ratios between them, and checks it."""

import math
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from densedemo import limits
from densedemo.bench.cases import BUILT_IN_SUITES, PROGRAMS, RUNNERS, Case, combinations, expand
from densedemo.errors import DenseDemoError

FIGURES = (
    *("samples_per_second", "steps_per_second", "latency_ms", "peak_rss_mb", "input_wait_share"),
    *("busiest_sent_mb", "lookup_skew", "row_skew"),
    *("bytes_per_row", "memory_growth", "checkpoint_mb", "hit_rate"),
    *("p99_ms", "p99_growth", "ready_seconds", "private_mb"),
    *("loss", "auc", "accuracy", "logloss", "hr_at_10", "ndcg_at_10"),
)


class Ratio(msgspec.Struct, forbid_unknown_fields=True):
    """The speed of the case that `of` picks, over that of the fastest of those that `over` picks.

    With `least`, it compares that figure instead: the others' smallest value over the one case's.
    """

    name: str
    of: dict[str, object]
    over: dict[str, object]
    target: int | float | None = None
    each: dict[str, object] = {}  # a matrix of settings that both sides share
    least: str | None = None


class Suite(msgspec.Struct):
    name: str
    description: str
    repeats: int
    cases: list[Case]
    ratios: list[Ratio]


class _SuiteFile(msgspec.Struct, forbid_unknown_fields=True):
    description: object = ""
    repeats: int = 3
    defaults: dict[str, object] = {}
    case: list[dict[str, object]] = []
    ratio: list[Ratio] = []


class _CaseTable(msgspec.Struct):
    """The keys of a `[[case]]` table that are checked here. The rest are flags, which its runner checks."""

    data: dict[str, object] = {}
    min: dict[str, object] = {}
    max: dict[str, object] = {}


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN_SUITES.glob("*.toml"))


def load_suite(name: str, only: str = "", repeats: int | None = None) -> Suite:
    """Returns a built-in suite or a file's, with only the cases that have `only` in their labels."""
    names = built_in_names()
    path = BUILT_IN_SUITES / f"{name}.toml" if name in names else Path(name)
    if not path.is_file():
        raise DenseDemoError(f"{name} is no file and no suite. Choose {', '.join(names)}.")
    limits.SUITE_BYTES.check(path.stat().st_size, name)
    try:
        fields = tomllib.loads(path.read_text("utf-8-sig"))
        fields = {
            key: value for key, value in fields.items() if value != {}
        }  # These are bare headings.
        suite = _build(path.stem, msgspec.convert(fields, _SuiteFile))
    except (ValueError, TypeError, OverflowError, RecursionError, msgspec.ValidationError) as error:
        raise DenseDemoError(
            f"{path} is not a valid suite: {error}. See docs/benchmarks.md."
        ) from error
    if not (cases := [case for case in suite.cases if only in case.label]):
        raise DenseDemoError(f"no case of {suite.name} has {only!r} in its label. Check --only.")
    return msgspec.structs.replace(suite, cases=cases, repeats=repeats or suite.repeats)


def _build(name: str, file: _SuiteFile) -> Suite:
    tables = [{"name": name} | file.defaults | table for table in file.case]
    matrices = [*tables, *(ratio.each for ratio in file.ratio)]
    limits.CASES.check(sum(map(_count_combinations, matrices)), f"the suite {name}")
    cases = [case for table in tables for case in _cases_of(table)]
    if not cases or file.repeats < 1:
        raise ValueError("it needs a [[case]], and repeats of 1 or more")
    labels = [case.label for case in cases]
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise ValueError(f"two cases are both {twice[0]!r}; give them different names")
    ratios = [ratio for table in file.ratio for ratio in _ratios_of(table, cases)]
    return Suite(name, str(file.description), file.repeats, cases, ratios)


def _count_combinations(table: dict[str, object]) -> int:
    return math.prod(len(value) for value in table.values() if isinstance(value, list))


def _check_figures(names: Iterable[str]) -> None:
    if unknown := set(names) - set(FIGURES):
        raise ValueError(f"{min(unknown)!r} is not one of the figures {', '.join(FIGURES)}")


def _ratios_of(table: Ratio, cases: list[Case]) -> Iterator[Ratio]:
    """Yields a ratio for each combination of the settings in `table.each`."""
    if table.least is not None:
        _check_figures([table.least])
    for shared in combinations(table.each):
        title = " ".join([table.name, *map(str, shared.values())])
        ratio = Ratio(
            title, shared | table.of, shared | table.over, table.target, least=table.least
        )
        if sum(case.matches(ratio.of) for case in cases) != 1:
            raise ValueError(f"`of` must pick one case in the ratio {title!r}")
        if not any(case.matches(ratio.over) for case in cases):
            raise ValueError(f"`over` picks no case in the ratio {title!r}")
        yield ratio


def _cases_of(table: dict[str, object]) -> list[Case]:
    fields = msgspec.convert(table | {"data": table.get("data") or {}}, _CaseTable)
    _check_figures(fields.min | fields.max)
    cases = expand(table)
    for case in cases:
        if case.runner not in (known := RUNNERS | PROGRAMS):
            raise ValueError(f"the runner of {case.name!r} must be one of {', '.join(known)}")
        has_workers = case.uses_mpi or case.runner in (*RUNNERS, "torchrec")
        if case.workers < 1 or (case.workers > 1 and not has_workers):
            raise ValueError(f"{case.runner} cannot have {case.workers} workers")
    return cases
