"""What all commands share: their parser and flag types, messages, progress bars and tables.

rich is imported only where something is drawn, because `make gpu-check` runs where it is not installed.
"""

import argparse
import logging
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, TextIO, TypeVar

from densedemo.errors import DenseDemoError
from densedemo.limits import Limit

Number = TypeVar("Number", int, float)
_SECONDS_BETWEEN_DRAWS = 0.1


class HelpFormatter(argparse.HelpFormatter):
    """Shows a flag's default, where it has one worth showing."""

    def _get_help_string(self, action: argparse.Action) -> str | None:
        shown = action.default and action.default is not argparse.SUPPRESS
        listed = isinstance(action.default, tuple)
        default = ",".join(map(str, action.default)) if listed else "%(default)s"
        return f"{action.help} (default: {default})" if shown else action.help

    def _format_action_invocation(self, action: argparse.Action) -> str:
        """Leaves out the value of a switch, which is needed only to turn it off."""
        is_switch = action.nargs == "?" and action.const == "true"
        names = ", ".join(action.option_strings)
        return names if is_switch else super()._format_action_invocation(action)


class Parser(argparse.ArgumentParser):
    """A parser that takes flags only by their whole names, as do the parsers of its subcommands.

    With abbreviations, any new flag could make a command line ambiguous that works today.
    """

    def __init__(self, **options: Any) -> None:
        options.setdefault("formatter_class", HelpFormatter)
        super().__init__(allow_abbrev=False, **options)


class Once(argparse.Action):
    """The action of a flag that looks repeatable, but takes one value. It refuses a second one."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        earlier = getattr(namespace, self.dest, self.default)
        if earlier not in (self.default, values):
            self.repeated(earlier, values)
        setattr(namespace, self.dest, values)

    def repeated(self, earlier: Any, later: Any) -> None:
        raise argparse.ArgumentError(
            self, f"takes one value, but was given {earlier!r} and {later!r}. Choose one"
        )


class LastList(Once):
    """The action of a list that scripts override by giving it again. It warns that the two do not add up."""

    def repeated(self, earlier: list[str], later: list[str]) -> None:
        warn(
            f"--{self.dest} was given twice, so {' '.join(earlier)} is not read. To read them all, "
            f"give it once: --{self.dest} {' '.join([*earlier, *later])}"
        )


def number(
    kind: type[Number], accepts: Callable[[Number], bool], wanted: str
) -> Callable[[str], Number]:
    """Returns an argparse type for finite numbers that pass `accepts`. Its error says what was `wanted`."""

    def parse(text: str) -> Number:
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
    """Parses a list such as `512,256` or `512-256`."""
    return tuple(positive_int(part) for part in text.replace("-", ",").split(","))


def up_to(
    limit: Limit, kind: Callable[[str], int | tuple[int, ...]] = positive_int
) -> Callable[[str], Any]:
    """Returns the argparse type `kind`, of one number or several, with a limit on each number."""

    def parse(text: str) -> int | tuple[int, ...]:
        value = kind(text)
        if max(value if isinstance(value, tuple) else [value]) > limit.most:
            raise argparse.ArgumentTypeError(
                f"the limit is {limit.most:,} {limit.of}, so {text} is too many"
            )
        return value

    return parse


class ProgressBar:
    """Counts work as it is done, and draws it on the last line of `stream` if there is one.

    rich lays the line out. Its live display is not used: that hides the cursor, which a worker that
    leaves by `os._exit` would never show again, and it draws nothing on a dumb terminal.

    Attributes:
        n: the units of work done so far.
        note: text to show at the end of the line.
    """

    def __init__(
        self, stream: TextIO | None, total: int | None, unit: str, label: str, initial: int
    ) -> None:
        self.n = initial
        self.note = ""
        self._stream = stream
        self._unit = unit
        self._drawn_at = -math.inf
        self._drawn_width = 0
        if stream:
            from rich import progress

            self._layout = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.TaskProgressColumn(),
                progress.BarColumn(bar_width=None),
                progress.TimeRemainingColumn(),
                progress.TextColumn("{task.fields[figures]}", markup=False),
                expand=True,
            )
            self._layout.add_task(label, total=total, completed=initial, figures="")

    def update(self, count: int = 1) -> None:
        """Adds to the work done."""
        self.n += count
        if self._stream and time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_DRAWS:
            self.draw()

    def draw(self) -> None:
        if not self._stream:
            return
        from rich.console import Console

        (task,) = self._layout.tasks
        self._layout.update(task.id, completed=self.n)
        count = _short(self.n) if task.total is None else f"{_short(self.n)}/{_short(task.total)}"
        task.fields["figures"] = f"{count}, {_short(task.speed or 0)}{self._unit}/s {self.note}"
        # mpiexec gives its ranks a terminal of no size. A full line would wrap on some terminals.
        columns = self._stream.isatty() and os.get_terminal_size(self._stream.fileno()).columns
        self._drawn_width = (columns or 80) - 1
        console = Console(file=self._stream, width=self._drawn_width, height=1)
        with console.capture() as capture:
            console.print(self._layout.get_renderable())
        self._write("\r" + capture.get().partition("\n")[0])
        self._drawn_at = time.monotonic()

    def erase(self) -> None:
        self._write(f"\r{'':{self._drawn_width}}\r")

    def keep(self) -> None:
        """Draws the bar a last time, and moves on to the next line."""
        self.draw()
        self._write("\n")

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Takes the bar away while the block prints whole lines."""
        self.erase()
        yield
        self.draw()

    def _write(self, text: str) -> None:
        if self._stream:
            with suppress(OSError):  # A terminal that has hung up must not end the job.
                self._stream.write(text)
                self._stream.flush()


_shown_bar: ContextVar[ProgressBar | None] = ContextVar("shown_bar", default=None)


@contextmanager
def bar(
    stream: TextIO,
    shown: bool,
    total: int | None,
    unit: str,
    label: str = "",
    initial: int = 0,
    keep: bool = True,
) -> Iterator[ProgressBar]:
    """Yields a bar, which is drawn only if it is `shown`. With `keep`, its last state stays on screen."""
    progress_bar = ProgressBar(stream if shown else None, total, unit, label, initial)
    if not shown:
        yield progress_bar
        return
    token = _shown_bar.set(progress_bar)
    try:
        progress_bar.draw()
        yield progress_bar
    finally:
        _shown_bar.reset(token)
        if keep:
            progress_bar.keep()
        else:
            progress_bar.erase()


def progress(total: int | None, unit: str, label: str) -> AbstractContextManager[ProgressBar]:
    """Returns a block with a bar on stderr if that is a terminal. The bar goes when the block ends."""
    return bar(sys.stderr, sys.stderr.isatty(), total, unit, label, keep=False)


@contextmanager
def held_stderr() -> Iterator[None]:
    """Hides what is written to stderr in the block, unless the block raises an unexpected exception.

    TensorFlow's C++ code logs some lines before it reads the log level.
    """
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception as error:
            if not isinstance(error, DenseDemoError):
                held.seek(0)
                os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


def no_progress() -> AbstractContextManager[ProgressBar]:
    """Returns a block with a bar that is never shown."""
    return bar(sys.stderr, False, None, "", "", keep=False)


def _short(value: float) -> str:
    """Returns a number in a few characters, such as 1.234M."""
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.3g}"


def printable(text: str) -> str:
    """Returns a user's text with escapes for its control characters, which a terminal would obey."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def table(rows: Sequence[Sequence[str]], widths: Sequence[int]) -> list[str]:
    """Returns the lines of a table whose columns are at least so wide. All but the first align right."""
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
    """Prints log records. Unlike a StreamHandler, it lets BrokenPipeError through."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno > logging.INFO else sys.stdout
        _write_line(stream, f"[{record.levelname}]: {record.getMessage()}")


_logger = logging.getLogger("densedemo")
_logger.addHandler(_ConsoleHandler())
_logger.setLevel(logging.INFO)
_logger.propagate = False  # Otherwise a program that logs too would show each line twice.
info: Callable[[str], None] = _logger.info
warn: Callable[[str], None] = _logger.warning


def report_error(error: object) -> None:
    _write_line(sys.stderr, f"[ERROR]: {error}")


def _write_line(stream: TextIO, line: str) -> None:
    """Writes a line above any progress bar, and in one piece, because launchers tag each write."""
    shown = _shown_bar.get()
    with shown.hidden() if shown else nullcontext():
        stream.write(f"{line}\n")
        stream.flush()


def run_tool(action: Callable[[], None]) -> int:
    """Runs a one-process command and returns its exit status."""
    # As an exception, SIGTERM lets `finally` blocks remove temporary files.
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        action()
    except BrokenPipeError:  # The reader has gone, as in `densedemo inspect FILE | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (DenseDemoError, OSError) as error:
        report_error(error)
        return error.exit_status if isinstance(error, DenseDemoError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
