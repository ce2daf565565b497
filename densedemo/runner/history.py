"""The course of a run, in `metrics.jsonl` and as TensorBoard events."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean

import tensorflow as tf

from densedemo.embedding.engine import table_histories
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.files import check_replaceable, staged, starts_like, writing
from densedemo.kernels.caches import CacheTraffic
from densedemo.runner.progress import Progress, RunInfo
from densedemo.runner.record import without_nan
from densedemo.runtime.devices import HOST
from densedemo.runtime.host import machine
from densedemo.training.trainer import Trainer

_EVENTS = "events.out.tfevents.{}.densedemo"
# The second form is a first line that a killed job did not finish.
_is_history = starts_like(
    rb'\{"step": \d+, "time": [\d.]+, "(loss|eval|staleness)": |\{"step": [^}\n]*\Z'
)


class History:
    """Adds a line every `--log_every` steps, at each evaluation, and when the steps end.

    Every process has one and calls the same methods, which are collectives.

    Args:
        count_rows: a collective that returns each table's rows by worker.
    """

    def __init__(
        self,
        run: RunInfo,
        folder: Path,
        first_step: int,
        count_rows: Callable[[], dict[str, list[int]]],
        trainer: Trainer,
    ) -> None:
        self._run = run
        self._count_rows = count_rows
        self._trainer = trainer
        self._logged_rows = self._total_rows()
        self._logged_step = first_step
        self._files = HistoryFiles(folder, first_step)
        run.engine.comm.on_first(self._files.check_replaceable)
        self._evicting = [table for table in run.tables if table.has_lifetimes]
        self._logged_tallies = table_histories(run.engine, self._evicting) if self._evicting else []

    def on_step(self, progress: Progress) -> None:
        if progress.step % self._run.config.files.log_every == 0:
            self.log(progress)

    def log(self, progress: Progress, metrics: dict[str, float] | None = None) -> None:
        """Records the steps since the last line, and the metrics of an evaluation if they are given."""
        comm = self._run.engine.comm
        figures: dict[str, object] = {}
        if steps := progress.step - self._logged_step:
            figures = self._figures_of(progress, steps)
        if metrics is not None:
            figures["eval"] = metrics
        figures.update(self._run.topology.new_figures())
        self._logged_step = progress.step
        if figures:
            comm.on_first(lambda: self._files.add(progress.step, figures))

    def _figures_of(self, progress: Progress, steps: int) -> dict[str, object]:
        """Returns the figures of the last so many steps, without those that this run does not have."""
        run, taken = self._run, self._trainer.driver.take_figures()
        first = len(progress.losses) - steps
        wait = fmean(progress.input_wait_seconds[first : first + steps] or [0.0])
        memories, waits = zip(
            *run.engine.comm.gather(lambda: (machine.rss_mb(), wait)), strict=True
        )
        rows, turnover = self._total_rows(), self._turnover()
        figures = {
            "loss": fmean(progress.losses[first:]),
            "task_loss": taken.task_losses or None,
            **self._rates(),
            "gradient_norm": taken.gradient_norm,
            "dense_gradient_norm": taken.dense_gradient_norm,
            "samples_per_second": steps
            * run.batches.batch_size
            / sum(progress.step_seconds[first:]),
            "input_wait_ms": 1000 * max(waits),
            "table_rows": rows,
            "unseen_keys": self._unseen(rows, taken.rows_stepped, turnover.get("miss_rate", {})),
            "rss_mb": max(memories),
            **turnover,
            **self._cache_figures(taken.rows_stepped),
        }
        return {name: figure for name, figure in figures.items() if figure is not None}

    def _total_rows(self) -> dict[str, int]:
        return {name: sum(rows) for name, rows in self._count_rows().items()}

    def _rates(self) -> dict[str, float]:
        """Returns the rates of the last update. The tables' is left out unless they have their own."""
        optimizer = self._trainer.learner.optimizer
        rates = {"learning_rate": optimizer.stated_rate}
        if optimizer.embedding_learning_rate is not None:
            rates["embedding_learning_rate"] = optimizer.embedding_learning_rate
        with tf.device(HOST):
            update = max(int(optimizer.iterations) - 1, 0)
            return {
                name: float(f"{rate(update) if callable(rate) else rate:.6g}")
                for name, rate in rates.items()
            }

    def _unseen(
        self, rows: Mapping[str, int], stepped: Mapping[Table, int], miss_rates: Mapping[str, float]
    ) -> dict[str, float]:
        """Returns, by table, the share of the steps' distinct keys that had no row."""
        shares = {}
        for table in self._run.tables:
            if table.rows or table.has_lifetimes:
                shares[table.name] = miss_rates.get(table.name, 0.0)
            elif keys := stepped.get(table):
                created = rows[table.name] - self._logged_rows[table.name]
                shares[table.name] = min(created / keys, 1.0)  # Micro-batches create rows early.
                self._logged_rows[table.name] = rows[table.name]
        return shares

    def _cache_figures(self, stepped: Mapping[Table, int]) -> dict[str, object]:
        """Returns what the caches of all workers have done since the last line."""
        engine = self._run.engine
        if not (by_table := engine.cache_traffic(self._run.tables) if engine.cache_traffic else {}):
            return {}
        rows = {table: stepped[table] for table in by_table if stepped.get(table)}
        hits = {table: max(count - by_table[table].misses, 0) for table, count in rows.items()}
        totals = CacheTraffic(*map(sum, zip(*by_table.values(), strict=True)))._asdict()
        del totals["misses"]
        if not rows:
            return {"cache": totals}
        return {
            "cache": {"hit_rate": sum(hits.values()) / sum(rows.values()), **totals},
            "hit_rate": {table.name: hits[table] / count for table, count in rows.items()},
        }

    def _turnover(self) -> dict[str, dict[str, float]]:
        """Returns what has happened since the last line to the tables whose keys come and go."""
        figures: dict[str, dict[str, float]] = defaultdict(dict)
        latest = table_histories(self._run.engine, self._evicting) if self._evicting else []
        for table, now, then in zip(self._evicting, latest, self._logged_tallies, strict=True):
            since = {name: count - then.tally[name] for name, count in now.tally.items()}
            for name in ("admitted", "expired", "evicted"):
                figures[f"rows_{name}"][table.name] = since[name]
            figures["keys_waiting"][table.name] = now.waiting
            figures["miss_rate"][table.name] = since["missed"] / max(since["seen"], 1)
        self._logged_tallies = latest
        return figures


class HistoryFiles:
    """Writes `metrics.jsonl` and the events. It keeps the lines up to `first_step`, and drops later ones."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder / "metrics.jsonl"
        self._board = folder / "tensorboard"
        self._first_step = first_step
        self._last_line: dict[str, object] = {}
        self._writer: tf.io.TFRecordWriter | None = None

    def check_replaceable(self) -> None:
        check_replaceable(self._path, "the history of a densedemo run", _is_history)

    def last_step(self) -> int:
        """Returns the highest step in the file, or -1 if it has none."""
        return max((step for step, _ in self._saved_lines()), default=-1)

    def add(self, step: int, figures: Mapping[str, object]) -> None:
        """Adds a line. More figures for the last line's step join that line."""
        if self._writer is None:
            self._open()
        line: dict[str, object] = {"step": step, "time": time.time()}
        line |= {name: without_nan(figure) for name, figure in figures.items()}
        earlier = self._last_line if self._last_line.get("step") == step else {}
        with writing(self._path), open(self._path, "a") as file:
            if earlier:
                file.truncate(max(0, file.tell() - len(_text(earlier))))
            self._last_line = earlier | line
            file.write(_text(self._last_line))
        self._emit([_event(line)])

    def _open(self) -> None:
        """Rewrites both files at the first new line, so that a run which fails before changes nothing."""
        self.check_replaceable()
        with writing(self._path.parent):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            kept = [line for step, line in self._saved_lines() if 0 < step <= self._first_step]
            with staged(self._path) as temporary:
                temporary.write_text("".join(map(_text, kept)))
            self._last_line = kept[-1] if kept else {}
            self._board.mkdir(exist_ok=True)
            for old in self._board.glob(_EVENTS.format("*")):
                old.unlink()
            events = self._board / _EVENTS.format(time.time_ns() // 1000)
            events.touch()
        self._writer = tf.io.TFRecordWriter(str(events))
        # START makes a running TensorBoard forget what it has read.
        start = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
        self._emit([{"file_version": "brain.Event:2"}, {"session_log": start}, *map(_event, kept)])

    def _emit(self, events: Sequence[Mapping[str, object]]) -> None:
        assert self._writer is not None
        try:
            for fields in events:
                event = tf.compat.v1.Event(**{"wall_time": time.time(), **fields})
                self._writer.write(event.SerializeToString())
            self._writer.flush()
        except tf.errors.OpError as error:
            raise DenseDemoError(f"cannot write to {self._board}: {error.message}.") from error

    def _saved_lines(self) -> Iterator[tuple[int, dict[str, object]]]:
        """Yields each whole line of the file, with its step."""
        if not self._path.exists():
            return
        for text in self._path.read_bytes().splitlines():
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):  # A job was killed while it wrote this line.
                continue
            if isinstance(line, dict) and isinstance(line.get("step"), int) and "time" in line:
                yield line["step"], line


def _text(line: Mapping[str, object]) -> str:
    return json.dumps(line) + "\n"


def _event(line: Mapping[str, object]) -> dict[str, object]:
    """Returns the fields of the TensorBoard event that has a line's figures."""
    scalars: dict[str, object] = {}
    for name, figure in line.items():
        if isinstance(figure, dict):
            scalars |= {f"{name}/{part}": value for part, value in figure.items()}
        else:
            scalars[name] = figure
    summary = tf.compat.v1.Summary()
    for tag, value in scalars.items():
        if tag not in ("step", "time") and value is not None:
            summary.value.add(tag=tag, simple_value=value)
    return {"wall_time": line["time"], "step": line["step"], "summary": summary}
