"""What the first process prints during a run."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean

from densedemo import console
from densedemo.embedding.store.rows import rows_by_owner
from densedemo.embedding.table import LIFETIME_OPTIONS, Table
from densedemo.runner.progress import Progress, RunInfo
from densedemo.runtime.process import current_launch

_ADAM_ROWS_WORTH_A_WARNING = 1_000_000
_FEWEST_ROWS_OF_A_SKEW = 16
_MOST_TABLES_LISTED = 4
_STEPS_BETWEEN_TABLE_CHECKS = 1000


class Printer:
    """Prints in the first process, and is silent in all others."""

    def __init__(self, is_first: bool) -> None:
        self.is_first = is_first
        self._warned: set[str] = set()

    def info(self, message: str) -> None:
        if self.is_first:
            _print(console.info, message)

    def warn(self, message: str, topic: str | None = None) -> None:
        """Warns once about each topic, which by default is the message itself."""
        if self.is_first and (topic or message) not in self._warned:
            self._warned.add(topic or message)
            _print(console.warn, message)


class Terminal:
    """Introduces a run, shows its steps, and warns of tables that will be slow."""

    def __init__(self, run: RunInfo, printer: Printer) -> None:
        self._run = run
        self.printer = printer
        self._advance_bar: Callable[[float], None] | None = None
        self._printed_steps = 0

    def introduce(self) -> None:
        """Prints what runs, on which data, and with which tables."""
        run, info = self._run, self.printer.info
        comm, batches, tables = run.engine.comm, run.batches, run.tables
        if comm.devices.gpus:
            workers, detail = _count(run.workers, "GPU worker"), run.precision.used
        else:
            workers = _count(run.workers, "CPU worker")
            detail = f"{_count(comm.devices.threads, 'thread')} a process"
        info(
            f"{run.config.runner.name}: {run.engine.description} on {workers} ({comm.name}, {detail})"
        )
        for note in batches.notes:
            self.printer.warn(note)
        info(
            f"Data: {batches.name} ({batches.schema.describe()}); an epoch is "
            f"{_count(batches.steps_per_epoch, 'step')} of {batches.batch_size:,} samples"
        )
        if batches.dropped:
            info(f"Dropped from each epoch: {_count(batches.dropped, 'sample')} that fill no batch")
        if len(tables) <= _MOST_TABLES_LISTED:
            for table in tables:
                info(f"Table {table.name}: {_describe_table(table, run.topology.row_owner)}")
        else:
            fixed = [table.rows for table in tables if table.rows]
            growing = len(tables) - len(fixed)
            info(f"Tables: {len(fixed)} fixed ({sum(fixed):,} rows in all), {growing} growing")

    @contextmanager
    def progress_bar(self, progress: Progress) -> Iterator[None]:
        """On a terminal, shows a bar in place of the lines for steps."""
        self.count_rows()
        shown, total = self.printer.is_first and _prints_to_terminal(), self._run.total_steps
        with console.bar(sys.stdout, shown, total=total, initial=progress.step, unit="step") as bar:

            def advance(loss: float) -> None:
                bar.note = f"loss={loss:.4f}"
                bar.update()

            self._advance_bar = advance if shown else None
            yield

    def on_step(self, progress: Progress) -> None:
        """Shows the step that was just taken. Now and then it is a collective."""
        if self._advance_bar:
            self._advance_bar(progress.losses[-1])
        elif self._line_is_due(progress):
            self.printer.info(self._line(progress))
            self._printed_steps = len(progress.losses)
        if len(progress.losses) == 1 or progress.step % _STEPS_BETWEEN_TABLE_CHECKS == 0:
            self.count_rows()

    def _line_is_due(self, progress: Progress) -> bool:
        is_first_or_last = len(progress.losses) == 1 or progress.step == self._run.total_steps
        return is_first_or_last or (progress.step - 1) % self._run.config.files.log_every == 0

    def _line(self, progress: Progress) -> str:
        """Returns the last step's loss, with the speed since the line before. The first step only traces."""
        line = f"Iteration: {progress.step - 1}, loss={progress.losses[-1]:.6f}"
        if not self._printed_steps:
            return line
        seconds = fmean(progress.step_seconds[self._printed_steps :])
        left = timedelta(
            seconds=round(min(seconds * (self._run.total_steps - progress.step), 1e13))
        )
        return f"{line} ({self._run.batches.batch_size / seconds:,.0f} samples/s, {left} left)"

    def count_rows(self) -> dict[str, list[int]]:
        """A collective that returns each table's rows by worker, and warns if they make the job slow."""
        run = self._run
        rows = rows_by_owner(run.engine.store, run.tables)
        all_rows = sum(map(sum, rows.values()))
        if run.config.train.optimizer == "adam" and all_rows > _ADAM_ROWS_WORTH_A_WARNING:
            self.printer.warn(
                f"adam steps all {all_rows:,} rows at every step. --optimizer=lazy_rmsprop on a "
                "run_sok_* runner steps only the rows of the batch.",
                topic="adam",
            )
        divided = [rows[t.name] for t in run.tables if run.engine.placements[t].name == "rows"]
        by_worker = [sum(counts) for counts in zip(*divided, strict=True)]
        most = max(by_worker, default=0)
        if most >= _FEWEST_ROWS_OF_A_SKEW and most >= 2 * fmean(by_worker):
            self.printer.warn(
                f"Worker {by_worker.index(most)} holds {most:,} rows, and the mean is "
                f"{fmean(by_worker):,.0f}. A key's owner is key mod workers, and these keys "
                "share a factor with the worker count. --placement hashed spreads them.",
                topic="skew",
            )
        return rows


def _describe_table(table: Table, owner: str) -> str:
    """Returns the table's kind, size and options. `owner` is the word for what holds its rows."""
    parts = [f"fixed, {table.rows:,} rows" if table.rows else "growing"]
    if table.max_rows_per_worker:
        parts.append(f"up to {table.max_rows_per_worker:,} rows a {owner}")
    parts.append(f"width {table.width}")
    parts += [f"{name} {value}" for name in LIFETIME_OPTIONS if (value := getattr(table, name))]
    if table.dtype != "float32":
        parts.append(f"in {table.dtype}")
    return ", ".join(parts)


def format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name}={value:.4f}" for name, value in metrics.items())


def _print(how: Callable[[str], None], message: str) -> None:
    """Prints a message. If its reader has gone, the run saves and stops as it does on SIGTERM.

    Ctrl-C on `| tee log` ends `tee` first, and that must not cost the checkpoint.
    """
    try:
        how(message)
    except BrokenPipeError:
        stream = sys.stdout if how is console.info else sys.stderr
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        signal.raise_signal(signal.SIGTERM)


def _prints_to_terminal() -> bool:
    """Returns whether this process's output reaches a terminal unchanged."""
    launch = current_launch()
    if not launch.launcher:
        return sys.stdout.isatty()
    # mpiexec gives its ranks a terminal even when its own output goes to a file, and horovodrun
    # puts a tag before everything that they print.
    try:
        launcher_output = os.readlink(f"/proc/{os.getppid()}/fd/1")
    except OSError:  # The parent is another user's, as Slurm's daemon is.
        return False
    return not launch.by_horovodrun and launcher_output.startswith(("/dev/pts/", "/dev/tty"))


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
