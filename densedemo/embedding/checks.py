"""Errors that are found inside the graph. All workers see the same verdict at the same step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from densedemo.comm import int64_ops
from densedemo.embedding.request import Refusal
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError, DivergedError, SharedError

_SMALLER_TABLES = (
    "Use more workers, fewer rows, a smaller width or an optimizer with less state, or keep the "
    "tables of GPU workers in host memory (--table_device cpu)"
)


@dataclass(frozen=True)
class Problem:
    """An error that a step may meet. With `after_value`, its message quotes a number of that step."""

    message: str
    after_value: str = ""
    kind: type[SharedError] = SharedError

    def describe(self, value: int) -> str:
        return f"{self.message}{value}{self.after_value}" if self.after_value else self.message


NOT_FINITE = Problem(
    "the loss or a gradient is not finite at step ",
    "; the weights were left as they were. Lower the learning rate, and check the data and initial "
    "weights for NaN or huge values.",
    DivergedError,
)


@dataclass(frozen=True)
class Check:
    """`failed[i]` (bool) says whether the step met `problems[i]`, which quotes `values[i]` (int64)."""

    failed: tf.Tensor
    values: tf.Tensor
    problems: Sequence[Problem]

    def raise_if_failed(self) -> None:
        """For a check whose tensors have values."""
        for i in self.failed.numpy().nonzero()[0]:
            raise self.problems[i].kind(self.problems[i].describe(int(self.values[i])))

    def assertion(self) -> Any:
        """The op that raises inside a graph."""
        first = tf.argmax(tf.cast(self.failed, tf.float32))
        texts = [(problem.message, problem.after_value) for problem in self.problems]
        start, end = tf.unstack(tf.gather(texts, first))
        value = tf.where(tf.equal(end, ""), "", tf.strings.as_string(tf.gather(self.values, first)))
        return tf.debugging.Assert(~tf.reduce_any(self.failed), [start + value + end])


_collecting: ContextVar[tuple[tf.Graph | None, list[Check]] | None] = ContextVar(
    "checks", default=None
)


def current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


@contextmanager
def collected() -> Iterator[list[Check]]:
    """Within the block, this graph's checks are put in a list for the caller to raise after the step."""
    checks: list[Check] = []
    token = _collecting.set((current_graph(), checks))
    try:
        yield checks
    finally:
        _collecting.reset(token)


def are_collected() -> bool:
    return _collecting.get() is not None


def report(
    failed: tf.Tensor, problems: Sequence[Problem], values: tf.Tensor | None = None
) -> list[Any]:
    """Collects the check, or else raises. In a graph, returns the op that will raise."""
    check = Check(failed, tf.zeros_like(failed, tf.int64) if values is None else values, problems)
    if (collecting := _collecting.get()) and collecting[0] is current_graph():
        collecting[1].append(check)
    elif tf.executing_eagerly():
        check.raise_if_failed()
    else:
        return [check.assertion()]
    return []


def report_keys_outside(tables: Sequence[Table], bounds: tf.Tensor) -> list[Any]:
    """`bounds` is [workers, tables, 2]: the smallest and largest key that each worker has."""
    if not any(table.rows for table in tables):
        return []
    low = int64_ops.reduce_min(bounds[:, :, 0], axis=0)
    high = tf.reduce_max(bounds[:, :, 1], axis=0)
    firsts, lasts = (tf.constant([t.valid_keys[i] for t in tables], tf.int64) for i in (0, 1))
    problems = [key_outside(table) for table in tables]
    return report((low < firsts) | (high > lasts), problems, tf.where(low < firsts, low, high))


def key_outside(table: Table) -> Problem:
    return Problem(
        "key ",
        f" is outside table {table.name!r}, which holds keys {table.first_key} to "
        f"{table.fixed_keys.stop - 1}. Give the table more rows (--vocabulary_size), let it grow "
        "(rows=None, --max_vocabulary_size_per_gpu), or fold the keys (convert --buckets_per_slot).",
    )


def no_refusals(tables: int) -> tf.Tensor:
    return tf.zeros([tables, len(Refusal)])


def refusal(table: Table, reason: Refusal) -> str:
    if reason is Refusal.NO_MEMORY:
        return no_memory(f"the new rows of table {table.name!r}")
    if not table.max_rows_per_worker:
        return f"table {table.name!r} is full: a worker cannot hold more rows. Use more workers."
    return (
        f"table {table.name!r} is full: a worker needs more than its {table.max_rows_per_worker:,} "
        "rows. Raise --max_vocabulary_size_per_gpu (max_rows_per_worker), or use more workers."
    )


def no_memory(what: str, cure: str = _SMALLER_TABLES) -> str:
    return f"a worker has no memory left for {what}. {cure}; `densedemo plan` shows what takes it."


@contextmanager
def memory_for(what: str, cure: str = _SMALLER_TABLES) -> Iterator[None]:
    """Explains TensorFlow's error for a device that is out of memory."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise DenseDemoError(no_memory(what, cure)) from error
