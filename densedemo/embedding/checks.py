"""Errors that are found inside the graph. All workers see the same verdict at the same step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError, DivergedError, SharedError
from densedemo.kernels.errors import explaining_caches
from densedemo.kernels.requests import AnyRequest, tables_in
from densedemo.kernels.shard import Refusal
from densedemo.kernels.tables import TableSpec

_ASSERTIONS = "densedemo/assertions"  # The name of a collection of a graph.
_SMALLER_TABLES = (
    "Use more workers, fewer rows, a smaller width or an optimizer with less state, or keep the "
    "tables of GPU workers in host memory (--table_device cpu), or any on a disk (--table_device disk)"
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
    """Some problems that a step is tested for.

    The boolean `failed[i]` says whether it met `problems[i]`, which quotes the int64 `values[i]`.
    """

    failed: Tensor
    values: Tensor
    problems: Sequence[Problem]

    @classmethod
    def of(cls, failed: Tensor, problems: Sequence[Problem], values: Tensor | None) -> "Check":
        return cls(failed, tf.zeros_like(failed, tf.int64) if values is None else values, problems)

    @classmethod
    def joined(cls, checks: Sequence["Check"]) -> "Check":
        failed = tf.concat([check.failed for check in checks], 0)
        values = tf.concat([check.values for check in checks], 0)
        return cls(failed, values, [problem for check in checks for problem in check.problems])

    def raise_if_failed(self) -> None:
        """Raises the first problem that was met. The tensors must be eager."""
        if met := self.failed.numpy().nonzero()[0].tolist():
            problem = self.problems[met[0]]
            raise problem.kind(problem.describe(int(self.values[met[0]])))

    def assertion(self) -> tf.Operation:
        """Returns the op that raises the first problem inside a graph."""
        first = tf.argmax(tf.cast(self.failed, tf.float32))
        texts = [(problem.message, problem.after_value) for problem in self.problems]
        start, end = tf.unstack(tf.gather(texts, first))
        value = tf.where(tf.equal(end, ""), "", tf.strings.as_string(tf.gather(self.values, first)))
        return tf.debugging.Assert(~tf.reduce_any(self.failed), [start + value + end])


@dataclass(frozen=True)
class _Collector:
    graph: tf.Graph | None
    checks: list[Check]
    lockstep: bool


_collector: ContextVar[_Collector | None] = ContextVar("checks", default=None)


def current_graph() -> tf.Graph | None:
    """Returns the graph that is being traced, or None in eager code."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


@contextmanager
def collected(checks: list[Check], lockstep: bool = False) -> Iterator[list[Check]]:
    """Within the block, this graph's checks go into the list, for the caller to raise after the step.

    With `lockstep` the caller promises that all workers are taking the same step.
    """
    token = _collector.set(_Collector(current_graph(), checks, lockstep))
    try:
        yield checks
    finally:
        _collector.reset(token)


def collected_so_far() -> list[Check]:
    collector = _collector.get()
    return list(collector.checks) if collector and collector.graph is current_graph() else []


def in_lockstep() -> bool:
    """Returns whether the caller of `collected` has promised that all workers take this step."""
    return bool((collector := _collector.get()) and collector.lockstep)


def is_step(graph: tf.Graph) -> bool:
    """Returns whether this very graph is a step that all workers take, and not one that is nested in it."""
    return bool((collector := _collector.get()) and collector.lockstep and collector.graph is graph)


def report(
    failed: Tensor, problems: Sequence[Problem], values: Tensor | None = None
) -> list[tf.Operation]:
    """Adds a check to those that are being collected in this graph, or else calls `enforce`."""
    if (collector := _collector.get()) and collector.graph is current_graph():
        collector.checks.append(Check.of(failed, problems, values))
        return []
    return enforce(failed, problems, values)


def enforce(
    failed: Tensor, problems: Sequence[Problem], values: Tensor | None = None
) -> list[tf.Operation]:
    """Raises the first problem that was met. In a graph, it returns the op that will."""
    check = Check.of(failed, problems, values)
    if graph := current_graph():
        assertion = check.assertion()
        graph.add_to_collection(_ASSERTIONS, assertion)
        return [assertion]
    check.raise_if_failed()
    return []


def enforced_so_far() -> list[tf.Operation]:
    """Returns the ops that `enforce` has added to the graph that is being traced."""
    graph = current_graph()
    return [op for op in graph.get_collection(_ASSERTIONS) if op.graph is graph] if graph else []


def enforce_after(checks: Sequence[Check], effects: Sequence[tf.Operation]) -> list[tf.Operation]:
    """Does what `enforce` does, once these ops have run."""
    with tf.control_dependencies(effects):
        check = Check.joined(checks)
    return enforce(check.failed, check.problems, check.values)


def misfit_flags(requests: Sequence[AnyRequest]) -> list[Tensor]:
    """Returns a flag for each weighted request, which is 1 if its weights do not fit its keys."""
    return [tf.cast(r.misfit, tf.int64) for r in requests if r.misfit is not None]


def report_misfits(requests: Sequence[AnyRequest[Table]], flags: Tensor) -> list[tf.Operation]:
    """Reports weights that do not fit their keys. `flags` has a row of `misfit_flags` for each worker."""
    problems = [Problem(weights_misfit(r.tables[0])) for r in requests if r.misfit is not None]
    return report(tf.reduce_any(flags > 0, axis=0), problems) if problems else []


def weights_misfit(table: Table) -> str:
    return (
        f"the weights for table {table.name!r} must have the kind and shape of its keys, with as "
        "many in each bag."
    )


def report_keys_outside(tables: Sequence[Table], bounds: Tensor) -> list[tf.Operation]:
    """Reports keys outside fixed tables. `bounds` [workers, tables, 2] has the least and greatest keys."""
    if not any(table.rows for table in tables):
        return []
    # Inverting the bits of the smallest keys reverses their order, so one comparison serves both ends.
    inversion = tf.constant([-1, 0], tf.int64)
    limits = tf.constant(
        [[~table.valid_keys[0], table.valid_keys[1]] for table in tables], tf.int64
    )
    inverted, values = tf.bitwise.bitwise_xor(bounds, inversion), bounds
    if bounds.shape[0] != 1:
        inverted = tf.reduce_max(inverted, axis=0)
        values = tf.bitwise.bitwise_xor(inverted, inversion)
    failed = tf.reshape(inverted, limits.shape) > limits
    problems = [key_outside(table) for table in tables for _ in range(2)]
    return report(tf.reshape(failed, [-1]), problems, tf.reshape(values, [-1]))


def report_bad_keys(requests: Sequence[AnyRequest[Table]], bounds: Tensor) -> list[tf.Operation]:
    """Makes both of those reports for a worker that tells no other. `bounds` is [tables, 2]."""
    guards = report_keys_outside(tables_in(requests), bounds[tf.newaxis])
    if flags := misfit_flags(requests):
        guards += report_misfits(requests, tf.stack([flags]))
    return guards


def key_outside(table: Table) -> Problem:
    return Problem(
        "key ",
        f" is outside table {table.name!r}, which holds keys {table.first_key} to "
        f"{table.fixed_keys.stop - 1}. Give the table more rows (--vocabulary_size), let it grow "
        "(rows=None, --max_vocabulary_size_per_gpu), or fold the keys (convert --buckets_per_slot).",
    )


def no_refusals(tables: int) -> Tensor:
    return tf.zeros([tables, len(Refusal)])


def refusal(table: Table | TableSpec, reason: Refusal) -> str:
    """Returns the message for rows that could not be created."""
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
    """Explains TensorFlow's error for a device that is out of memory, or for a cache that has failed."""
    try:
        with explaining_caches():
            yield
    except tf.errors.ResourceExhaustedError as error:
        raise DenseDemoError(no_memory(what, cure)) from error
