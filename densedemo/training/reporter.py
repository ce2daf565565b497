"""What the first worker prints during a run."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from densedemo import console
from densedemo.embedding.engines.base import Engine
from densedemo.embedding.table import Table
from densedemo.runtime.launch import Launch
from densedemo.training.inputs.reader import BatchSource

_ADAM_ROWS_WORTH_A_WARNING = 1_000_000
_FEWEST_ROWS_OF_A_SKEW = 16


class Reporter:
    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._warned: set[object] = set()

    def info(self, message: str) -> None:
        if self._speaks:
            _say(console.info, message)

    def warn(self, message: str, topic: object = None) -> None:
        """Warns once about each topic."""
        if self._speaks and (topic or message) not in self._warned:
            self._warned.add(topic or message)
            _say(console.warn, message)

    def engine(self, runner: str, engine: Engine, precision: str) -> None:
        cluster, devices = engine.cluster, engine.cluster.devices
        what = f"densedemo's sharded engine with {engine.kernels} kernels"
        if engine.name == "baseline":
            what = "the baseline engine with stock (portable) TensorFlow kernels"
        elif engine.name == "nvidia":
            what = f"NVIDIA's engine, {engine.kernels}, with Keras optimizers"
        where = "GPU" if devices.gpus else "CPU"
        detail = precision if devices.gpus else f"{_count(devices.threads, 'thread')} a process"
        workers = _count(cluster.size, f"{where} worker")
        self.info(f"{runner}: {what} on {workers} ({cluster.name}, {detail})")

    def data(self, reader: BatchSource) -> None:
        for note in reader.batches.notes:
            self.warn(note)
        self.info(
            f"Data: {reader.batches.name} ({reader.schema.describe()}); an epoch is "
            f"{_count(reader.steps_per_epoch, 'step')} of {reader.global_batch_size:,} samples"
        )
        if reader.dropped:
            self.info(
                f"Dropped from each epoch: {_count(reader.dropped, 'sample')} that fill no batch"
            )

    def tables(self, tables: list[Table]) -> None:
        for table in tables if len(tables) <= 4 else []:
            kind = f"fixed, {table.rows:,} rows" if table.rows else "growing"
            cap = table.max_rows_per_worker
            limit = f", up to {cap:,} rows a worker" if cap else ""
            self.info(f"Table {table.name}: {kind}{limit}, width {table.width}")
        if len(tables) > 4:
            fixed = [table.rows for table in tables if table.rows]
            growing = len(tables) - len(fixed)
            self.info(f"Tables: {len(fixed)} fixed ({sum(fixed):,} rows in all), {growing} growing")

    def rows(self, rows: dict[str, list[int]], optimizer: str) -> None:
        """Takes each table's rows by worker."""
        by_worker = [sum(counts) for counts in zip(*rows.values(), strict=True)]
        total, most = sum(by_worker), max(by_worker, default=0)
        if optimizer == "adam" and total > _ADAM_ROWS_WORTH_A_WARNING:
            self.warn(
                f"adam steps all {total:,} rows at every step. --optimizer=lazy_adam on a "
                "run_sok_* runner steps only the rows of the batch.",
                topic="adam",
            )
        if most >= _FEWEST_ROWS_OF_A_SKEW and most * len(by_worker) >= 2 * total:
            self.warn(
                f"Worker {by_worker.index(most)} holds {most:,} rows, and the mean is "
                f"{total / len(by_worker):,.0f}. A key's owner is key mod workers, so hash keys "
                "that share a factor with the worker count, or use another count.",
                topic="skew",
            )

    @contextmanager
    def steps(self, total: int, done: int) -> Iterator[Callable[[int, float], None]]:
        """Yields what to call with each step's number and loss."""
        on_terminal = self._speaks and _prints_to_terminal()
        with console.bar(sys.stdout, on_terminal, total=total, initial=done, unit="step") as bar:

            def report(step: int, loss: float) -> None:
                if on_terminal:
                    bar.set_postfix_str(f"loss={loss:.4f}", refresh=False)
                    bar.update()
                else:
                    self.info(f"Iteration: {step}, loss={loss:.6f}")

            yield report


def _say(how: Callable[[str], None], message: str) -> None:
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
    launcher_output = os.path.realpath(f"/proc/{os.getppid()}/fd/1")
    return not launch.by_horovodrun and launcher_output.startswith(("/dev/pts/", "/dev/tty"))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
