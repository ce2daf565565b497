"""The rules that give all spellings of a value one text, and that split a cell into a list.

They are data, in RE2's syntax, because the converter runs them in Arrow and an exported model runs
them in TensorFlow. Each key version has its own. A released version decides what keys mean, so it
never changes.
"""

import functools
import re
import unicodedata
from dataclasses import dataclass

LIST_SEPARATOR = "\x01"  # goes before each item of a list whose items are known
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n")  # in any letter case
TRUTH = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
SPACE = r"\t-\r\x1c-\x1f\x{85}\p{Z}"  # what Arrow trims

# A point or a sign tells a number from a hexadecimal id such as 12e45.
EXPONENT_FORM = r"^-?[0-9](\.[0-9]{0,20}[eE][+-]?|[eE][+-])[0-9]{1,2}$"
# A spreadsheet keeps six digits of a long number, and a float sixteen.
ROUNDED = r"^-?[1-9]((\.[0-9]{1,5})?E\+1[1-9]|\.[0-9]+[eE]\+?(1[6-9]|[2-9][0-9]))$"

# Items are matched in this letter case, as "Nan" and "none" are words too.
_NULL = r"(?:NA|N/A|n/a|#N/A|<NA>|NaN|nan|NULL|null|None|\\N)"
NULL_ITEM = f"^{_NULL}$"
# Lists without nulls: those whose items were typed or quoted, and codes such as EU|NA.
LITERAL_LIST = rf"^{LIST_SEPARATOR}|^[A-Z]{{2,3}}([^0-9A-Za-z]+[A-Z]{{2,3}})+$"
# In these cells a first or a last piece that is blank comes of how the list is written, and is no gap.
OPENS_WITH_A_BLANK = rf"^(?:{LIST_SEPARATOR}|$|\s[^|;,]*$)"
CLOSES_WITH_A_BLANK = rf"^[^|;,{LIST_SEPARATOR}]*\s$"

COMPOSING_ROUNDS = 3  # a letter has at most three accents
MARKS = ("|", ";", ",")
_WORD = rf"[^\s{LIST_SEPARATOR}]*[0-9][^\s{LIST_SEPARATOR}]*"
_QUOTED = r"""'([^']*)'|"([^"]*)\""""
_NO_BRACKETS = (r"(?s)^\[(.*)\]$", r"\1")


@dataclass(frozen=True)
class Rewrite:
    """Patterns with their replacements. They apply to cells that have `only_if` and lack `unless`."""

    substitutions: tuple[tuple[str, str], ...]
    only_if: str | None = None
    unless: str | None = None


def _replace(
    pattern: str, replacement: str, only_if: str | None = None, unless: str | None = None
) -> Rewrite:
    return Rewrite(((pattern, replacement),), only_if, unless)


@dataclass(frozen=True)
class Normalization:
    """The rules of one key version.

    Attributes:
        values: the rewrites of a single value.
        unwrapping: the rewrites that take off the brackets and quotes in which programs print lists.
        spaced_word: a cell of two or more such words is a list, as "12 7" is and "New York" is not.
        canonical: whether it also writes out exponent forms, joins accents to their letters, drops nulls
            from lists, splits RecBole's sequences, and takes text in the file's true encoding.
    """

    values: tuple[Rewrite, ...]
    unwrapping: tuple[Rewrite, ...]
    spaced_word: str
    canonical: bool

    def splitting(self, separator: str | None, spaced: bool) -> list[Rewrite]:
        """Returns the rewrites that put LIST_SEPARATOR between the items of a cell.

        A cell splits at `separator`, or else at the first kind of mark that it has. If `spaced`,
        white space is the first kind.
        """
        if separator:
            marks = [re.escape(separator)]
        else:
            marks = [*map(re.escape, MARKS)]
            marks = [r"\s+", *marks] if spaced and self.canonical else marks
        rewrites = [_replace(mark, LIST_SEPARATOR, unless=LIST_SEPARATOR) for mark in marks]
        words = rf"^\s*{self.spaced_word}(\s+{self.spaced_word})+\s*$"
        return rewrites if separator else [*rewrites, _replace(r"\s+", LIST_SEPARATOR, words)]


NO_POINT_ZERO = _replace(r"^(-?[0-9]+)\.0+$", r"\1")  # pandas adds it in a column with blanks
_PLAIN_SPACES = (
    _replace(rf"^[{SPACE}\x{{feff}}\x{{200b}}]+|[{SPACE}\x{{feff}}\x{{200b}}]+$", ""),
    _replace(r"[\x{a0}\x{2007}\x{202f}]", " "),
)
_NO_IDLE_FRACTION = Rewrite(
    ((r"(\.[0-9]*?)0+([^0-9]|$)", r"\1\2"), (r"\.([^0-9]|$)", r"\1")),
    only_if=r"^([0-9]{4}-[0-9]{2}-[0-9]{2}[T ])?[0-9]{2}:[0-9]{2}:[0-9]{2}\.[0-9]+(Z|[+-][0-9:]+)?$",
)

NORMALIZATIONS = {
    1: Normalization(
        values=(NO_POINT_ZERO,),
        unwrapping=(
            Rewrite(
                (_NO_BRACKETS, (rf"\s*(?:{_QUOTED})\s*,?", LIST_SEPARATOR + r"\1\2")),
                only_if=r"""(?s)^\[\s*['"].*\]$""",
            ),
            _replace(*_NO_BRACKETS),
        ),
        spaced_word=_WORD,
        canonical=False,
    ),
    2: Normalization(
        values=(*_PLAIN_SPACES, NO_POINT_ZERO, _NO_IDLE_FRACTION),
        unwrapping=(
            *_PLAIN_SPACES,
            _replace(f"(?i)^({'|'.join(map(re.escape, MISSING[1:]))})$", ""),
            # PostgreSQL's {a,b}, but not a GUID in its braces.
            _replace(r"^\{([^{}|;]*)\}$", r"[\1]", unless=r"^\{[0-9A-Fa-f-]{36}\}$"),
            Rewrite(
                (
                    _NO_BRACKETS,
                    (
                        rf"\s*(?:{_QUOTED}|{_NULL}(?:\s|,|$)|([^,]+))\s*,?",
                        LIST_SEPARATOR + r"\1\2\3",
                    ),
                ),
                only_if=rf"""(?s)^\[(.*,)?\s*({_NULL}\s+)*['"].*\]$""",
            ),
            # NumPy prints whole floats as [1. 2.].
            Rewrite(((r"([0-9])\.([\s\]])", r"\1\2"), _NO_BRACKETS), only_if=_NO_BRACKETS[0]),
        ),
        spaced_word=f"(?:{_WORD}|{_NULL})",
        canonical=True,
    ),
}
NEWEST_KEY_VERSION = max(NORMALIZATIONS)


@functools.cache
def compositions() -> dict[str, str]:
    """Returns each pair of characters that Unicode's NFC joins, such as e and an acute, with the result."""
    pairs = {}
    for character in map(chr, range(0xC0, 0x20000)):
        parts = unicodedata.normalize("NFD", character)
        if len(parts) > 1 and unicodedata.normalize("NFC", parts) == character:
            pairs[unicodedata.normalize("NFC", parts[:-1]) + parts[-1]] = character
    return {pair: joined for pair, joined in pairs.items() if len(pair) == 2}
