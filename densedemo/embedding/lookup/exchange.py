"""The exchange of keys: each worker sends every owner a header, and then the keys that it announces.

A header has the sender's counts for that owner alone, so that what a worker sends and receives grows
no faster than the number of workers. The rest of it is the same for all owners: the sender's longest
runs, its fingerprint of the placements, and what shows bad input.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from densedemo.comm import int64_ops
from densedemo.comm.base import Communicator
from densedemo.comm.collectives import Splits
from densedemo.comm.ordering import Arrival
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

    sent: tf.Tensor
    received: tf.Tensor


@dataclass(frozen=True)
class ExchangedKeys:
    route: Route  # from this worker's requests to the owners' reply, and back
    routing: Routing[Table]
    requests: Sequence[AnyRequest[Table]]
    sent_counts: tf.Tensor  # [owner, 2, table]
    received_counts: tf.Tensor  # [sender, 2, table]
    received_keys: tf.Tensor
    float_splits: Splits  # of the gradients


class KeyExchange:
    """For one lookup's requests, or for others that are like them but for their keys."""

    def __init__(
        self,
        comm: Communicator,
        requests: Sequence[AnyRequest[Table]],
        routing: Routing[Table],
        fingerprint: int,
    ) -> None:
        self.comm, self.requests, self._routing = comm, requests, routing
        self._tables, self._fingerprint = routing.tables, fingerprint
        self._widths = [table.width for table in self._tables]

    def write_headers(self, route: Route) -> tf.Tensor:
        """This is the one time that a lookup waits for a GPU."""
        workers, flags = self.comm.size, checks.misfit_flags(self.requests)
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

    def report_bad_input(self, headers: Headers) -> list[Any]:
        """All workers find the same. Returns the ops that raise, unless checks are being collected."""
        tables = len(self._tables)
        with self.comm.on_host(), checks.collected([]) as found:
            differs = tf.not_equal(headers.received[:, 2 * tables + 2], self._fingerprint)
            checks.report(tf.reduce_any(differs, keepdims=True), [_PLACED_APART])
            verdicts = headers.received[:, 2 * tables + 3 :]
            bounds = tf.reshape(verdicts[:, : 2 * tables], [-1, tables, 2])
            checks.report_keys_outside(self._tables, bounds)
            checks.report_misfits(self.requests, verdicts[:, 2 * tables :])
            all_in_one = checks.Check.joined(found)
        with self.comm.on_host():
            return checks.report(all_in_one.failed, all_in_one.problems, all_in_one.values)

    def outgoing_keys(self, route: Route, headers: Headers) -> tuple[tf.Tensor, Splits]:
        """The arguments of the all-to-all."""
        with self.comm.on_host():
            sent, received, longest = self._read(headers)
            splits = Splits(self._runs_in(sent)[:, 0], self._runs_in(received)[:, 0], longest[0])
        return route.keys(sent), splits

    def start_headers(self, sent: tf.Tensor) -> Arrival:
        return self.comm.start_host_all_to_all(sent)

    def result(self, route: Route, headers: Headers, keys: tf.Tensor) -> ExchangedKeys:
        with self.comm.on_host():
            sent, received, longest = self._read(headers)
            floats = Splits(self._runs_in(sent)[:, 1], self._runs_in(received)[:, 1], longest[1])
        return ExchangedKeys(route, self._routing, self.requests, sent, received, keys, floats)

    def _read(self, headers: Headers) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The counts sent and received, and the job's longest runs of words and of floats."""
        size = 2 * len(self._tables)
        longest = tf.reduce_max(headers.received[:, size : size + 2], axis=0)
        sent, received = (
            tf.reshape(each[:, :size], [self.comm.size, 2, size // 2]) for each in headers
        )
        return sent, received, longest

    def _runs_in(self, counts: tf.Tensor) -> tf.Tensor:
        """[workers, 2]: the words and the floats for each."""
        return tf.reduce_sum(counts * [[1] * len(self._widths), self._widths], axis=2)
