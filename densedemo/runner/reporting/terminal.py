"""What the first process prints during a run."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from densedemo import console
from densedemo.embedding.table import LIFETIME_OPTIONS
from densedemo.runner.reporting import profile
from densedemo.runner.reporting.listener import Listener, Progress, RunInfo
from densedemo.runtime.launch import Launch

_ADAM_ROWS_WORTH_A_WARNING = 1_000_000
_FEWEST_ROWS_OF_A_SKEW = 16
_STEPS_BETWEEN_TABLE_CHECKS = 1000


class Printer:
    """Silent in all processes but the first."""

    def __init__(self, is_first: bool) -> None:
        self.is_first = is_first
        self._warned: set[object] = set()

    def info(self, message: str) -> None:
        if self.is_first:
            _print(console.info, message)

    def warn(self, message: str, topic: object = None) -> None:
        """Warns once about each topic."""
        if self.is_first and (topic or message) not in self._warned:
            self._warned.add(topic or message)
            _print(console.warn, message)


class TerminalListener(Listener):
    def __init__(self, run: RunInfo, printer: Printer) -> None:
        self._run, self.printer = run, printer
        self._bar: Any = None

    def introduce(self) -> None:
        run, info = self._run, self.printer.info
        comm, batches, tables = run.engine.comm, run.batches, run.tables
        gpus, threads = comm.devices.gpus, _count(comm.devices.threads, "thread")
        workers = _count(
            comm.pod.count("worker") if comm.pod else comm.size,
            "GPU worker" if gpus else "CPU worker",
        )
        detail = run.precision.used if gpus else f"{threads} a process"
        info(f"{run.runner}: {run.engine.description} on {workers} ({comm.name}, {detail})")
        for note in batches.notes:
            self.printer.warn(note)
        info(
            f"Data: {batches.name} ({batches.schema.describe()}); an epoch is "
            f"{_count(batches.steps_per_epoch, 'step')} of {batches.batch_size:,} samples"
        )
        if batches.dropped:
            info(f"Dropped from each epoch: {_count(batches.dropped, 'sample')} that fill no batch")
        for table in tables if len(tables) <= 4 else []:
            kind = f"fixed, {table.rows:,} rows" if table.rows else "growing"
            cap = table.max_rows_per_worker
            limit = f", up to {cap:,} rows a {'server' if comm.pod else 'worker'}" if cap else ""
            options = [
                f", {name} {value}" for name in LIFETIME_OPTIONS if (value := getattr(table, name))
            ]
            options += [f", in {table.dtype}"] * (table.dtype != "float32")
            info(f"Table {table.name}: {kind}{limit}, width {table.width}{''.join(options)}")
        if len(tables) > 4:
            fixed = [table.rows for table in tables if table.rows]
            growing = len(tables) - len(fixed)
            info(f"Tables: {len(fixed)} fixed ({sum(fixed):,} rows in all), {growing} growing")

    @contextmanager
    def progress_bar(self, progress: Progress) -> Iterator[None]:
        self.count_rows()
        shown, total = self.printer.is_first and _prints_to_terminal(), self._run.total_steps
        with console.bar(sys.stdout, shown, total=total, initial=progress.step, unit="step") as bar:
            self._bar = bar if shown else None
            yield

    def on_step(self, progress: Progress) -> None:
        if self._bar is None:
            self.printer.info(f"Iteration: {progress.step - 1}, loss={progress.losses[-1]:.6f}")
        else:
            self._bar.note = f"loss={progress.losses[-1]:.4f}"
            self._bar.update()
        if len(progress.losses) == 1 or progress.step % _STEPS_BETWEEN_TABLE_CHECKS == 0:
            self.count_rows()

    def on_end(self, record: dict[str, Any]) -> None:
        for line in _summary(record):
            self.printer.info(line)

    def count_rows(self) -> dict[str, list[int]]:
        """A collective: each table's rows by worker. It warns of what makes a job slow."""
        run, warn = self._run, self.printer.warn
        rows = run.engine.rows_by_owner(run.tables)
        divided = [rows[t.name] for t in run.tables if run.engine.placements[t].name == "rows"]
        by_worker = [sum(counts) for counts in zip(*divided, strict=True)]
        total, most, stepped = (
            sum(by_worker),
            max(by_worker, default=0),
            sum(map(sum, rows.values())),
        )
        if run.flags["optimizer"] == "adam" and stepped > _ADAM_ROWS_WORTH_A_WARNING:
            warn(
                f"adam steps all {stepped:,} rows at every step. --optimizer=lazy_rmsprop on a "
                "run_sok_* runner steps only the rows of the batch.",
                topic="adam",
            )
        if most >= _FEWEST_ROWS_OF_A_SKEW and most * len(by_worker) >= 2 * total:
            warn(
                f"Worker {by_worker.index(most)} holds {most:,} rows, and the mean is "
                f"{total / len(by_worker):,.0f}. A key's owner is key mod workers, and these keys "
                "share a factor with the worker count. --placement hashed spreads them.",
                topic="skew",
            )
        return rows


def format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name}={value:.4f}" for name, value in metrics.items())


def _summary(record: dict[str, Any]) -> list[str]:
    losses, lines = record["losses"], []
    if losses:
        ms = record["step_ms"]
        lines += [
            f"Trained {len(losses):,} steps; the loss went from {losses[0]:.4f} to {losses[-1]:.4f}",
            f"Step time: median {ms['median']:,.1f} ms (p10 {ms['p10']:,.1f}, p90 {ms['p90']:,.1f}), "
            f"{record['samples_per_second']:,.0f} samples/s",
        ]
    if record["interrupted"]:
        cure = (
            "--resume continues it"
            if record["config"]["checkpoint_dir"]
            else "without --checkpoint_dir, nothing was saved"
        )
        steps = record["first_step"] + len(losses)
        lines.append(f"Interrupted by {record['interrupted']} after {steps:,} steps; {cure}")
    if (servers := record.get("servers")) and servers["staleness"]:
        lines.append(
            "Staleness: {mean:.1f} batches on average, and {max} at most".format(
                **servers["staleness"]
            )
        )
    if record["skipped_steps"]:
        lines.append(
            f"Loss scaling skipped {record['skipped_steps']:,} steps whose gradients overflowed"
        )
    if record["phases_ms"]:
        lines += profile.summary(record)
    lines.append(f"Peak memory: {max(record['peak_rss_mb']):,.0f} MB in the largest process")
    if target := record["target"]:
        goal = f"{target['metric']}={target['value']:g}"
        if target["reached"]:
            lines.append(
                f"Reached {goal} after {target['step']:,} steps, in {target['seconds']:,.1f} s"
            )
        else:
            lines.append(f"Did not reach {goal}")
    if record["metrics"]:
        samples = record["data"]["eval_samples"]
        lines.append(f"Evaluation on {samples:,} samples: {format_metrics(record['metrics'])}")
    return lines


def _print(how: Callable[[str], None], message: str) -> None:
    """Ctrl-C on `| tee log` ends `tee` first. A reader that has gone must not cost the checkpoint."""
    try:
        how(message)
    except BrokenPipeError:
        stream = sys.stdout if how is console.info else sys.stderr
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        signal.raise_signal(signal.SIGTERM)


def _prints_to_terminal() -> bool:
    launch = Launch.detect()
    if not launch.launcher:
        return sys.stdout.isatty()
    # mpiexec gives its ranks a terminal even when its own output goes to a file, and horovodrun
    # puts a tag before everything that they print.
    try:
        launcher_output = os.readlink(f"/proc/{os.getppid()}/fd/1")
    except OSError:  # the parent is another user's, as Slurm's daemon is
        return False
    return not launch.by_horovodrun and launcher_output.startswith(("/dev/pts/", "/dev/tty"))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
