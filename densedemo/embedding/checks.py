"""Errors that are found inside the graph. All workers see the same verdict at the same step."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from densedemo.comm import int64_ops
from densedemo.embedding.request import Refusal
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError, DivergedError, SharedError

VALUE = "<value>"
NOT_FINITE = (
    f"the loss or a gradient is not finite at step {VALUE}; the weights were left as they were. "
    "Lower the learning rate, and check the data and initial weights for NaN or huge values."
)
_SMALLER_TABLES = (
    "Use more workers, fewer rows, a smaller width or an optimizer with less state, or keep the "
    "tables of GPU workers in host memory (--table_device cpu)"
)
_worker = threading.local()  # MirroredStrategy gives each worker a thread


@dataclass(frozen=True)
class Check:
    """`failed[i]` (bool) calls for `messages[i]`, in which VALUE stands for `values[i]` (int64)."""

    failed: Any
    values: Any
    messages: Sequence[str]

    def raise_if_failed(self) -> None:
        """For a check whose tensors have values."""
        for i in self.failed.numpy().nonzero()[0]:
            kind = DivergedError if self.messages[i] == NOT_FINITE else SharedError
            raise kind(self.messages[i].replace(VALUE, str(int(self.values[i]))))


@contextmanager
def collected() -> Iterator[list[Check]]:
    """Within the block, checks are put in a list for the caller to raise after the step."""
    _worker.checks = checks = list[Check]()
    try:
        yield checks
    finally:
        _worker.checks = None


def are_collected() -> bool:
    return getattr(_worker, "checks", None) is not None


def report(
    failed: tf.Tensor, messages: Sequence[str], values: tf.Tensor | None = None
) -> list[Any]:
    """Collects the check, or else raises. In a graph, returns the op that will raise."""
    check = Check(failed, tf.zeros_like(failed, tf.int64) if values is None else values, messages)
    if are_collected():
        _worker.checks.append(check)
    elif tf.executing_eagerly():
        check.raise_if_failed()
    else:
        first = tf.argmax(tf.cast(failed, tf.float32))
        value = tf.strings.as_string(tf.gather(check.values, first))
        message = tf.strings.regex_replace(tf.gather(list(messages), first), VALUE, value)
        return [tf.debugging.Assert(~tf.reduce_any(failed), [message])]
    return []


def report_keys_outside(tables: Sequence[Table], bounds: tf.Tensor) -> list[Any]:
    """`bounds` is [workers, tables, 2]: the smallest and largest key that each worker has."""
    if not any(table.rows for table in tables):
        return []
    low, high = (
        int64_ops.reduce_min(bounds[:, :, 0], axis=0),
        tf.reduce_max(bounds[:, :, 1], axis=0),
    )
    firsts, lasts = (tf.constant([t.valid_keys[i] for t in tables], tf.int64) for i in (0, 1))
    messages = [key_outside(table) for table in tables]
    return report((low < firsts) | (high > lasts), messages, tf.where(low < firsts, low, high))


def key_outside(table: Table) -> str:
    return (
        f"key {VALUE} is outside table {table.name!r}, which holds keys {table.first_key} to "
        f"{table.fixed_keys.stop - 1}. Give the table more rows (--vocabulary_size), let it grow "
        "(rows=None, --max_vocabulary_size_per_gpu), or fold the keys (convert --buckets_per_slot)."
    )


def no_refusals(tables: int) -> tf.Tensor:
    return tf.zeros([tables, len(Refusal)])


def refusal(table: Table, reason: Refusal) -> str:
    if reason is Refusal.TABLE_FULL:
        return table_full(table)
    return no_memory(f"the new rows of table {table.name!r}")


def no_memory(what: str, cure: str = _SMALLER_TABLES) -> str:
    return f"a worker has no memory left for {what}. {cure}; `densedemo plan` shows what takes it."


@contextmanager
def memory_for(what: str, cure: str = _SMALLER_TABLES) -> Iterator[None]:
    """Explains TensorFlow's error for a device that is out of memory."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise DenseDemoError(no_memory(what, cure)) from error


def table_full(table: Table) -> str:
    if not table.max_rows_per_worker:
        return f"table {table.name!r} is full: a worker cannot hold more rows. Use more workers."
    return (
        f"table {table.name!r} is full: a worker needs more than its {table.max_rows_per_worker:,} "
        "rows. Raise --max_vocabulary_size_per_gpu (max_rows_per_worker), or use more workers."
    )
