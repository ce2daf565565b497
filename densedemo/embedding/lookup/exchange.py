"""The exchange of keys: each worker sends every owner a header, and then the keys that it announces.

A header has the sender's counts for that owner alone, so that what a worker sends and receives grows
no faster than the number of workers. The rest of it is the same for all owners: the sender's longest
runs, its fingerprint of the placements, and what shows bad input.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm import int64_ops
from densedemo.comm.base import Communicator
from densedemo.comm.collectives import Splits
from densedemo.embedding import checks
from densedemo.embedding.table import Table
from densedemo.kernels.requests import AnyRequest
from densedemo.kernels.routing import Route, Routing

_PLACED_APART = checks.Problem(
    "the processes have placed a table differently. All must give it the same placement, and first "
    "use their tables in the same order."
)


class Headers(NamedTuple):
    """Matrices in host memory, with a row for each worker."""

    sent: Tensor
    received: Tensor


@dataclass(frozen=True)
class ExchangedKeys:
    """What a worker knows once all keys have reached their owners.

    Attributes:
        route: leads from this worker's requests to the owners' replies, and back.
        sent_counts, received_counts: [worker, 2, table], as kernels/routing.py describes them.
        float_splits: the splits of the gradients' all-to-all.
    """

    route: Route
    routing: Routing[Table]
    requests: Sequence[AnyRequest[Table]]
    sent_counts: Tensor
    received_counts: Tensor
    received_keys: Tensor
    float_splits: Splits


class KeyExchange:
    """Writes and reads the headers of one lookup, or of later ones that differ only in their keys."""

    def __init__(
        self,
        comm: Communicator,
        requests: Sequence[AnyRequest[Table]],
        routing: Routing[Table],
        fingerprint: int,
    ) -> None:
        self.comm = comm
        self.requests = requests
        self._routing = routing
        self._tables = routing.tables
        self._fingerprint = fingerprint
        self._widths = [table.width for table in self._tables]

    def write_headers(self, route: Route) -> Tensor:
        """Returns a header for each owner. This is the one time that a lookup waits for a GPU."""
        workers = self.comm.size
        flags = checks.misfit_flags(self.requests)
        words = tf.concat([tf.reshape(t, [-1]) for t in (route.counts, route.bounds, *flags)], 0)
        with self.comm.on_host():
            tables = len(self._tables)
            counts, rest = int64_ops.split(
                words, [workers * 2 * tables, 2 * tables + len(flags)], 2
            )
            counts = tf.reshape(counts, [workers, 2 * tables])
            longest = tf.reduce_max(self._runs_in(tf.reshape(counts, [workers, 2, tables])), axis=0)
            for_all = tf.concat([longest, [self._fingerprint], rest], axis=0)
            return tf.concat([counts, tf.broadcast_to(for_all, [workers, *for_all.shape])], axis=1)

    def report_bad_input(self, headers: Headers) -> list[tf.Operation]:
        """Reports the bad input of any worker, as `checks.report` does. All workers find the same."""
        tables = len(self._tables)
        with self.comm.on_host(), checks.collected([]) as collected:
            differs = tf.not_equal(headers.received[:, 2 * tables + 2], self._fingerprint)
            checks.report(tf.reduce_any(differs, keepdims=True), [_PLACED_APART])
            verdicts = headers.received[:, 2 * tables + 3 :]
            bounds = tf.reshape(verdicts[:, : 2 * tables], [-1, tables, 2])
            checks.report_keys_outside(self._tables, bounds)
            checks.report_misfits(self.requests, verdicts[:, 2 * tables :])
            check = checks.Check.joined(collected)
        with self.comm.on_host():
            return checks.report(check.failed, check.problems, check.values)

    def outgoing_keys(self, route: Route, headers: Headers) -> tuple[Tensor, Splits]:
        """Returns the arguments of the all-to-all of keys."""
        with self.comm.on_host():
            sent, received, longest = self._read(headers)
            splits = Splits(self._runs_in(sent)[:, 0], self._runs_in(received)[:, 0], longest[0])
        return route.keys(sent), splits

    def result(self, route: Route, headers: Headers, keys: Tensor) -> ExchangedKeys:
        """Returns the record of the exchange, given the keys that have arrived."""
        with self.comm.on_host():
            sent, received, longest = self._read(headers)
            floats = Splits(self._runs_in(sent)[:, 1], self._runs_in(received)[:, 1], longest[1])
        return ExchangedKeys(route, self._routing, self.requests, sent, received, keys, floats)

    def _read(self, headers: Headers) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the counts sent and received, and the job's longest runs of words and of floats."""
        size = 2 * len(self._tables)
        longest = tf.reduce_max(headers.received[:, size : size + 2], axis=0)
        sent, received = (
            tf.reshape(side[:, :size], [self.comm.size, 2, size // 2]) for side in headers
        )
        return sent, received, longest

    def _runs_in(self, counts: Tensor) -> Tensor:
        """Returns a matrix [workers, 2] with the number of words and of floats for each worker."""
        return tf.reduce_sum(counts * [[1] * len(self._widths), self._widths], axis=2)
