"""What reading some rows has shown, for the verdicts that only the whole log allows.

The pieces of a log are read apart, on other threads or hosts or in an earlier job. So all of this is
plain data, which can be stored, and the findings of consecutive pieces can be merged.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol, Self, TypeVar

from densedemo.data.converters.history_checks import AlignmentCheck, MeetingCheck
from densedemo.data.converters.hive_arrays import HiveArrays
from densedemo.data.converters.keys import KeyVersionTracker
from densedemo.data.converters.lists import MarkCheck
from densedemo.data.converters.padding import PaddingCheck


class _Check(Protocol):
    def merge(self, later: Self) -> None: ...


_SomeCheck = TypeVar("_SomeCheck", bound=_Check)


@dataclass
class Findings:
    """The counts of rows, and the state of each check by the name of what it follows.

    Attributes:
        failed: the conditions of `--where` that have left some row out.
        unknown: for each label, the samples in which it is blank.
        lacking: for each column, the files that lack it.
    """

    good_rows: int = 0
    bad_rows: int = 0
    ignored_rows: int = 0
    first_bad_row: str = ""
    failed: set[str] = field(default_factory=set)
    unknown: dict[str, int] = field(default_factory=dict)
    lacking: dict[str, int] = field(default_factory=dict)
    key_versions: KeyVersionTracker = field(default_factory=KeyVersionTracker)
    marks: dict[str, MarkCheck] = field(default_factory=dict)
    hive_arrays: dict[str, HiveArrays] = field(default_factory=dict)
    paddings: dict[str, PaddingCheck] = field(default_factory=dict)
    meetings: dict[str, MeetingCheck] = field(default_factory=dict)
    alignments: dict[str, AlignmentCheck] = field(default_factory=dict)

    def merge(self, later: "Findings") -> None:
        """Adds the findings of the rows that come next, and refuses the log if that is clear already."""
        self.good_rows += later.good_rows
        self.bad_rows += later.bad_rows
        self.ignored_rows += later.ignored_rows
        self.first_bad_row = self.first_bad_row or later.first_bad_row
        self.failed |= later.failed
        self.unknown = dict(Counter(self.unknown) + Counter(later.unknown))
        self.lacking = dict(Counter(self.lacking) + Counter(later.lacking))
        self.key_versions.merge(later.key_versions)
        _merge(self.marks, later.marks)
        _merge(self.hive_arrays, later.hive_arrays)
        _merge(self.paddings, later.paddings)
        _merge(self.meetings, later.meetings)
        _merge(self.alignments, later.alignments)

    def check_lists(self) -> None:
        """Refuses lists that a model would misread. These must be the findings of the whole log."""
        for checks in (self.hive_arrays, self.paddings, self.meetings, self.alignments):
            for check in checks.values():
                check.finish()


def _merge(checks: dict[str, _SomeCheck], later: dict[str, _SomeCheck]) -> None:
    for name, check in later.items():
        if name in checks:
            checks[name].merge(check)
        else:
            checks[name] = check
