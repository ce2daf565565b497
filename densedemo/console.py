"""What commands share: flag types, progress bars, and ending on an error without a traceback."""

import argparse
import functools
import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from densedemo.errors import DenseDemoError
from densedemo.limits import Limit

if TYPE_CHECKING:
    from tqdm import tqdm


@functools.cache
def _tqdm() -> "type[tqdm[Any]]":
    """Imported on first use, so that `make gpu-check` runs where the package is not installed."""
    from tqdm import tqdm

    # tqdm's own lock is a named semaphore, which a worker that ends abruptly would leave behind.
    tqdm.set_lock(threading.RLock())
    return tqdm


class HelpFormatter(argparse.HelpFormatter):
    """Shows a flag's default, where it has one worth showing."""

    def _get_help_string(self, action: argparse.Action) -> str | None:
        shown = action.default and action.default is not argparse.SUPPRESS
        listed = isinstance(action.default, tuple)
        default = ",".join(map(str, action.default)) if listed else "%(default)s"
        return f"{action.help} (default: {default})" if shown else action.help


class Once(argparse.Action):
    """For a flag that looks as if it could be repeated, but takes one value: refuses a second."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        earlier = getattr(namespace, self.dest)
        if earlier not in (self.default, values):
            self.repeated(earlier, values)
        setattr(namespace, self.dest, values)

    def repeated(self, earlier: Any, later: Any) -> None:
        raise argparse.ArgumentError(
            self, f"takes one value, but was given {earlier!r} and {later!r}. Choose one"
        )


class LastList(Once):
    """For a list that scripts override by giving it again: says that the two do not add up."""

    def repeated(self, earlier: Any, later: Any) -> None:
        warn(
            f"--{self.dest} was given twice, so {' '.join(earlier)} is not read. To read them all, "
            f"give it once: --{self.dest} {' '.join([*earlier, *later])}"
        )


def number(kind: type, accepts: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    """An argparse type that says what it wanted."""

    def parse(text: str) -> Any:
        try:
            value = kind(text)
            if math.isfinite(value) and accepts(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse


positive_int = number(int, lambda n: 0 < n < 2**63, "a whole number above 0")
natural = number(int, lambda n: 0 <= n < 2**63, "a whole number, 0 or more")
positive_float = number(float, lambda x: x > 0, "a number above 0")
not_negative = number(float, lambda x: x >= 0, "a number, 0 or more")
fraction = number(float, lambda x: 0 <= x < 1, "at least 0 and below 1")


def positive_ints(text: str) -> tuple[int, ...]:
    """`512,256` or `512-256`."""
    return tuple(positive_int(part) for part in text.replace("-", ",").split(","))


def up_to(limit: Limit, kind: Callable[[str], Any] = positive_int) -> Callable[[str], Any]:
    """The argparse type `kind`, for one number or several, with a limit on each."""

    def parse(text: str) -> Any:
        value = kind(text)
        if max(value if isinstance(value, tuple) else [value]) > limit.most:
            raise argparse.ArgumentTypeError(
                f"the limit is {limit.most:,} {limit.of}, so {text} is too many"
            )
        return value

    return parse


def bar(stream: TextIO, shown: bool, **options: Any) -> "tqdm[Any]":
    if shown and not (stream.isatty() and os.get_terminal_size(stream.fileno()).columns):
        options |= {"ncols": 80, "nrows": 24}  # tqdm draws nothing on a terminal of no size
    return _tqdm()(file=stream, disable=not shown, **options)


def progress(total: int | None, unit: str, label: str) -> "tqdm[Any]":
    """A bar on a terminal, and nothing elsewhere."""
    shown = sys.stderr.isatty()
    return bar(sys.stderr, shown, total=total, unit=unit, desc=label, unit_scale=True, leave=False)


def table(rows: Sequence[Sequence[str]], widths: Sequence[int]) -> list[str]:
    """The lines of a table whose columns are at least so wide. All but the first align right."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    first, *rest = widths
    columns = [Column(min_width=first), *(Column(min_width=w, justify="right") for w in rest)]
    grid = Table.grid(*columns)
    for row in rows:
        grid.add_row(*map(Text, row))
    lines = Console(width=10_000).render_lines(grid, pad=False)
    return ["".join(part.text for part in line).rstrip() for line in lines]


class _ConsoleHandler(logging.Handler):
    """Unlike a StreamHandler it lets BrokenPipeError through, and makes room for progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno > logging.INFO else sys.stdout
        _write_line(stream, f"[{record.levelname}]: {record.getMessage()}")


_logger = logging.getLogger("densedemo")
_logger.addHandler(_ConsoleHandler())
_logger.setLevel(logging.INFO)
_logger.propagate = False  # or a program that logs too would show each line twice
info: Callable[[str], None] = _logger.info
warn: Callable[[str], None] = _logger.warning


def report_error(error: object) -> None:
    _write_line(sys.stderr, f"[ERROR]: {error}")


def _write_line(stream: TextIO, line: str) -> None:
    """In one piece, as launchers tag and interleave each write."""
    with _tqdm().external_write_mode(file=stream, nolock=True):
        stream.write(f"{line}\n")
        stream.flush()


def run_tool(action: Callable[[], None]) -> int:
    """Runs a one-process command and returns its exit status."""
    # As an exception, SIGTERM lets `finally` blocks remove temporary files.
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        action()
    except BrokenPipeError:  # `densedemo inspect FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (DenseDemoError, OSError) as error:
        report_error(error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
