"""The course of a run, in `metrics.jsonl` and as TensorBoard events."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import tensorflow as tf

from densedemo.errors import DenseDemoError
from densedemo.files import check_replaceable, staged, starts_like, writing
from densedemo.runner.reporting.listener import Listener, Progress, RunInfo
from densedemo.runner.reporting.record import without_nan
from densedemo.runtime.host import machine

_EVENTS = "events.out.tfevents.{}.densedemo"
# The second form is a first line that a killed job did not finish.
_is_history = starts_like(
    rb'\{"step": \d+, "time": [\d.]+, "(loss|eval|staleness)": |\{"step": [^}\n]*\Z'
)


class HistoryListener(Listener):
    """Adds a line every `--log_every` steps, at each evaluation, and when the steps end."""

    def __init__(
        self,
        run: RunInfo,
        folder: Path,
        first_step: int,
        count_rows: Callable[[], dict[str, list[int]]],
        staleness: Sequence[int] = (),
    ) -> None:
        """`staleness` grows as parameter servers apply batches."""
        self._staleness, self._stale_steps = staleness, 0
        self._run, self._count_rows = run, count_rows
        self._history, self._logged_step = History(folder, first_step), first_step
        run.engine.comm.on_first(self._history.check_replaceable)
        self._changing = [table for table in run.tables if table.has_lifetimes]
        self._earlier = run.engine.histories(self._changing) if self._changing else []

    def on_last_step(self, progress: Progress) -> None:
        self._log(progress, {})

    def on_step(self, progress: Progress) -> None:
        if progress.step % self._run.flags["log_every"] == 0:
            self._log(progress, {})

    def on_evaluation(self, progress: Progress) -> None:
        self._log(progress, {"eval": progress.metrics})

    def _log(self, progress: Progress, figures: dict[str, Any]) -> None:
        comm = self._run.engine.comm
        if steps := progress.step - self._logged_step:
            samples = steps * self._run.batches.batch_size
            figures = {
                "loss": fmean(progress.losses[-steps:]),
                "samples_per_second": samples / sum(progress.step_seconds[-steps:]),
                "table_rows": {name: sum(rows) for name, rows in self._count_rows().items()},
                "rss_mb": max(comm.gather(machine.rss_mb)),
                **self._turnover(),
            } | figures
        if recent := self._staleness[self._stale_steps :]:
            figures["staleness"] = {"mean": fmean(recent), "max": max(recent)}
        self._logged_step, self._stale_steps = progress.step, self._stale_steps + len(recent)
        if figures:
            comm.on_first(lambda: self._history.add(progress.step, figures))

    def _turnover(self) -> dict[str, dict[str, float]]:
        """For the tables whose keys come and go: what has happened since the last line."""
        figures: dict[str, dict[str, float]] = defaultdict(dict)
        latest = self._run.engine.histories(self._changing) if self._changing else []
        for table, now, then in zip(self._changing, latest, self._earlier, strict=True):
            since = {name: count - then.tally[name] for name, count in now.tally.items()}
            for name in ("admitted", "expired", "evicted"):
                figures[f"rows_{name}"][table.name] = since[name]
            figures["keys_waiting"][table.name] = now.waiting
            figures["miss_rate"][table.name] = since["missed"] / max(since["seen"], 1)
        self._earlier = latest
        return figures


class History:
    """A run that resumes keeps the lines up to its checkpoint, and drops those of the lost steps."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path, self._board = folder / "metrics.jsonl", folder / "tensorboard"
        self._first_step = first_step
        self._writer: Any = None

    def check_replaceable(self) -> None:
        check_replaceable(self._path, "the history of a densedemo run", _is_history)

    def last_step(self) -> int:
        return max((line["step"] for line in self._lines()), default=-1)

    def _open(self) -> None:
        """At the first new line, so that a run which fails before it changes nothing."""
        self.check_replaceable()
        with writing(self._path.parent):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            kept = [line for line in self._lines() if 0 < line["step"] <= self._first_step]
            with staged(self._path) as temporary:
                temporary.write_text("".join(map(_text, kept)))
            self._last = kept[-1] if kept else {"step": None}
            self._board.mkdir(exist_ok=True)
            for old in self._board.glob(_EVENTS.format("*")):
                old.unlink()
            events = self._board / _EVENTS.format(time.time_ns() // 1000)
            events.touch()
        self._writer = tf.io.TFRecordWriter(str(events))
        # START makes a running TensorBoard forget what it has read.
        start = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
        self._emit([{"file_version": "brain.Event:2"}, {"session_log": start}, *map(_event, kept)])

    def add(self, step: int, figures: dict[str, Any]) -> None:
        """More figures of the last line's step join that line."""
        if self._writer is None:
            self._open()
        line = without_nan({"step": step, "time": time.time(), **figures})
        earlier = self._last if self._last["step"] == step else {}
        with writing(self._path), open(self._path, "a") as file:
            if earlier:
                file.truncate(max(0, file.tell() - len(_text(earlier))))
            self._last = earlier | line
            file.write(_text(self._last))
        self._emit([_event(line)])

    def _emit(self, events: list[dict[str, Any]]) -> None:
        try:
            for fields in events:
                event = tf.compat.v1.Event(**{"wall_time": time.time(), **fields})
                self._writer.write(event.SerializeToString())
            self._writer.flush()
        except tf.errors.OpError as error:
            raise DenseDemoError(f"cannot write to {self._board}: {error.message}.") from error

    def _lines(self) -> Iterator[dict[str, Any]]:
        for text in self._path.read_bytes().splitlines() if self._path.exists() else []:
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):  # a job was killed while it wrote this one
                continue
            if isinstance(line, dict) and isinstance(line.get("step"), int) and "time" in line:
                yield line


def _text(line: dict[str, Any]) -> str:
    return json.dumps(line) + "\n"


def _event(line: dict[str, Any]) -> dict[str, Any]:
    summary = tf.compat.v1.Summary()
    for name, figure in line.items():
        parts = (
            {f"{name}/{k}": v for k, v in figure.items()}
            if isinstance(figure, dict)
            else {name: figure}
        )
        for tag, value in parts.items():
            if name not in ("step", "time") and value is not None:
                summary.value.add(tag=tag, simple_value=value)
    return {"wall_time": line["time"], "step": line["step"], "summary": summary}
