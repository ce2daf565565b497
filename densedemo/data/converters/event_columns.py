"""Finds the columns that hold the user, the item, the rating and the time in a log of events."""

import re
from collections.abc import Mapping, Sequence

from densedemo import console
from densedemo.data.sources.chunk import NUMBER
from densedemo.data.sources.layout import Hints, without_type
from densedemo.data.sources.source import Source, announce
from densedemo.errors import DenseDemoError

ROLES = ("user", "item", "rating", "time")
NO_COLUMN = "none"
Roles = dict[str, int | None]

_ID = "(id|idx|index|key|no)?"
_EVENT = "unix|epoch|rating|rated|review|event|click|order|purchase|interaction|transaction|invoice"
# Whole names, in lower case and without their punctuation.
_NAMES = {
    "user": f"(user|customer|visitor|reviewer|member|u){_ID}",
    "item": f"(item|movie|film|product|book|video|song|track|game|anime|article|business|i){_ID}",
    "rating": "ratings?|score|stars",
    "time": f"({_EVENT})*(time|date|datetime|timestamp|tstamp|stamp|ts)(s|ms|us|ns|utc)?"
    "|(rated|created|updated|watched|viewed|clicked)(at|on)",
}
_SOME_TIME = re.compile(r"time|stamp|(^|[^a-z])date|date$|_at$")  # release_date, watch_time
_ROW_ID = re.compile(r"|id|idx|index|row.*|unnamed.*|#|no\.?")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_LARGEST_RATING = 10
_BY_NUMBER = "give the columns' numbers, such as --user=1 --item=2 --time=4"


def hints_for(stated: Mapping[str, str]) -> Hints:
    """Returns what the names and numbers that a user gave, by role, say of the files."""
    return Hints(2).picking(name for name in stated.values() if name.lower() != NO_COLUMN)


def is_header(cells: list[str]) -> bool:
    """Returns whether a row names the user and the item. If ids are words, only that shows a header."""
    return bool(_named(cells, "user") and _named(cells, "item"))


def roles_in_order(
    sources: Sequence[Source], stated: Mapping[str, str], ignored: Sequence[str] = ()
) -> list[Roles]:
    """Returns and announces each source's roles, for events that are put in order by any time they have."""
    roles = [find_roles(source, stated) | dict.fromkeys(ignored) for source in sources]
    for source, matched in zip(sources, roles, strict=True):
        if matched["time"] is None and "time" not in stated:
            console.warn(
                f"{source.path} has no column known as a time, so a user's last row is held out. "
                "--time names one."
            )
    listed = [{role: [] if i is None else [i] for role, i in matched.items()} for matched in roles]
    announce(sources, listed)
    if len({matched["time"] is None for matched in roles}) > 1:
        raise DenseDemoError(
            "only some of the inputs have a time, so their rows cannot be put in order. Name it "
            "with --time, or pass --time=none."
        )
    return roles


def find_roles(source: Source, stated: Mapping[str, str]) -> Roles:
    """Returns each role's column: as `stated` by name or number, else by the header, else by place."""
    roles: Roles = {
        role: None if name.lower() == NO_COLUMN else source.find_column(role, name)
        for role, name in stated.items()
    }
    if not {"user", "item"} <= roles.keys():
        for row in source.title:
            if _named(row, "user") or _named(row, "item"):
                raise source.misfit_header(row, _BY_NUMBER)
    if source.header and source.has_names():
        roles = _by_name(source, source.header, roles)
    elif not {"user", "item"} <= roles.keys():
        roles = _by_place(source) | roles
    elif "time" not in roles and _unused(source, roles):
        raise DenseDemoError(
            f"{source.path} has no names for its columns. Give the number of the time as --time, "
            f"or pass --time={NO_COLUMN}."
        )
    taken = [column for column in roles.values() if column is not None]
    if roles["user"] is None or roles["item"] is None or len(set(taken)) < len(taken):
        raise DenseDemoError(
            f"the user, item and time of {source.path} need a column each. Name them with --user, "
            "--item and --time."
        )
    return {role: roles.get(role) for role in ROLES}


def _named(header: list[str], role: str) -> list[int]:
    """Returns the columns whose names are usual for this role."""
    names = (re.sub(r"[\W_]", "", without_type(name)) for name in header)
    return [i for i, name in enumerate(names) if re.fullmatch(_NAMES[role], name)]


def _by_name(source: Source, header: list[str], stated: Roles) -> Roles:
    """Returns the columns by their names, and asks the user where those leave a doubt."""
    roles = dict(stated)
    for role in ROLES:
        if role in stated:
            continue
        fits = [i for i in _named(header, role) if i not in stated.values()]
        if len(fits) > 1 and role != "time":  # a film's title beside its id
            fits = [
                i for i in fits if len(_numbers(source, i)) == len(source.first_values(i))
            ] or fits
        if len(fits) > 1 and role != "rating":  # whose value is not used
            raise source.ambiguous(role, role, fits)
        if fits:
            roles[role] = fits[0]
    times = [i for i in _unused(source, roles) if _SOME_TIME.search(without_type(header[i]))]
    if not times and "time" not in roles and {"user", "item"} <= roles.keys():
        times = [i for i in _unused(source, roles) if _may_be_time(source, i)]
    if times and "time" not in roles:
        raise DenseDemoError(
            f"in {source.path}, the time of an interaction may or may not be "
            f"{source.describe(times)}. Name its column with --time, or pass --time={NO_COLUMN}."
        )
    unknown = [role for role in ("user", "item") if role not in roles]
    left = [i for i in _unused(source, roles) if not _ROW_ID.fullmatch(without_type(header[i]))]
    left = [i for i in left if i not in times]
    if len(unknown) == 1 and len(left) == 1:
        return roles | {unknown[0]: left[0]}
    if len(unknown) == 1 and left:
        raise source.ambiguous(unknown[0], unknown[0], left)
    if unknown:
        raise DenseDemoError(
            f"the header of {source.path} ({', '.join(header)}) does not tell the user and the "
            "item. Name their columns with --user and --item."
        )
    return roles


def _may_be_time(source: Source, column: int) -> bool:
    """Returns whether a column of an unknown name holds dates, or numbers like today's times."""
    cells = source.first_values(column)
    are_numbers = len(_numbers(source, column)) == len(cells)
    are_times = _holds_times(source, column) if are_numbers else all(map(_DATE.match, cells))
    return bool(cells) and are_times


def _by_place(source: Source) -> Roles:
    """Returns the columns in the order user, item, rating, time.

    Row numbers may come before them, and the last two may be absent.
    """

    def holds_ratings(column: int) -> bool:
        small = [number for number in _numbers(source, column) if number <= _LARGEST_RATING]
        return len(small) >= 0.9 * len(source.first_values(column))

    columns = list(range(source.width))
    if (lasts := source.first_cells(columns[-1])) and not any(lasts):
        columns.pop()  # a delimiter ends each line
    firsts = source.first_cells(0)
    one_too_many = len(columns) == 5 or (len(columns) == 4 and not holds_ratings(columns[2]))
    if one_too_many and len(set(firsts)) == len(firsts) and not _holds_times(source, columns[2]):
        columns.pop(0)  # row numbers
    has_time = len(columns) == 4 or (len(columns) == 3 and not holds_ratings(columns[2]))
    time = columns.pop() if has_time else None
    rating = columns.pop() if len(columns) == 3 and holds_ratings(columns[2]) else None
    if len(columns) != 2:
        raise DenseDemoError(
            f"{source.path} has {source.width} columns that are not user, item, rating and time, "
            f"in this order. To say which is which, {_BY_NUMBER}."
        )
    return {"user": columns[0], "item": columns[1], "rating": rating, "time": time}


def _holds_times(source: Source, column: int) -> bool:
    """Returns whether all numbers of a column are seconds or milliseconds from 1990 to 2040."""
    seconds = [n / 1000 if n > 1e11 else n for n in _numbers(source, column)]
    return all(6.3e8 < n < 2.2e9 for n in seconds)


def _unused(source: Source, roles: Roles) -> list[int]:
    return [i for i in range(source.width) if i not in roles.values()]


def _numbers(source: Source, column: int) -> list[float]:
    cells = (cell.replace(",", ".") for cell in source.first_values(column))
    return [float(cell) for cell in cells if re.match(NUMBER, cell)]
