"""The gates that a report must pass, such as `auc>=-0.002`."""

import math
import operator
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from densedemo.errors import DenseDemoError

# From here on, a bound looks like one on the metric itself, and nearly any difference lies below it.
_AMBIGUOUS = 0.05
_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_FORM = re.compile(
    r"\s*(?P<metric>[^<>]+?)(?:\.(?P<part>difference|low|high|value))?\s*(?P<operator>[<>]=?)\s*"
    r"(?P<bound>[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?)\s*"
)


@dataclass(frozen=True)
class Requirement:
    """A bound on a metric. Without a label's name, it is for every label that has the metric.

    Attributes:
        part: "difference", "low" or "high" of the comparison with the baseline, or the model's own "value".
    """

    text: str
    metric: str
    part: str
    operator: str
    bound: float

    @classmethod
    def parse(cls, text: str, has_baseline: bool) -> "Requirement":
        if not (match := _FORM.fullmatch(text)):
            raise DenseDemoError(
                f"{text!r} is no requirement. Write a metric, one of >=, <=, > and <, and a number, "
                'in quotes: "auc>=-0.002".'
            )
        part = match["part"] or ("difference" if has_baseline else "value")
        requirement = cls(
            text.strip(), match["metric"], part, match["operator"], float(match["bound"])
        )
        if part != "value" and not has_baseline:
            raise DenseDemoError(
                f"{text} bounds a difference, so it needs a baseline. Give --against."
            )
        if has_baseline and not match["part"] and requirement.bound >= _AMBIGUOUS:
            raise DenseDemoError(
                f"{text} may bound the metric or its difference from the baseline. Write "
                f"{requirement.metric}.value or {requirement.metric}.difference."
            )
        if part == "value" and requirement.bound <= 0:
            raise DenseDemoError(
                f"{text} bounds the metric itself, which is never below 0. To bound its difference from a "
                "baseline, give --against."
            )
        return requirement

    def metrics_among(self, names: Collection[str]) -> list[str]:
        """Returns the results that it is about, and refuses it if there is none."""
        found = [name for name in names if self.metric in (name, name.partition("/")[0])]
        if not found:
            raise DenseDemoError(
                f"{self.text} names {self.metric!r}, and the metrics are {', '.join(names)}."
            )
        return found

    def verdicts(self, report: Mapping[str, Any]) -> Iterator[dict[str, object]]:
        """Yields an entry of the report's `requirements` for each metric. One that has no value fails."""
        values = {name: value for name, value in report["overall"].items() if name != "samples"}
        if self.part != "value":
            # This lacks the labels that the baseline does not learn.
            compared = report["against"]["overall"]
            values = {
                name: compared[name][self.part] if name in compared else math.nan for name in values
            }
        for name in self.metrics_among(values):
            is_met = _OPERATORS[self.operator](values[name], self.bound)
            yield {
                "requirement": self.text,
                "metric": name,
                "part": self.part,
                "found": values[name],
                "met": is_met,
            }
