"""A worker: it takes batches from the chief, looks keys up on the servers, and pushes gradients to them."""

import signal
import time
import traceback
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from densedemo.embedding import checks
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import current
from densedemo.errors import DenseDemoError, UnreachableError
from densedemo.kernels import buffers
from densedemo.ps import dense, messages, wire
from densedemo.ps.cluster.membership import Follower
from densedemo.ps.dense import DenseLayout
from densedemo.ps.engine import OutgoingGradients, ServedEngine
from densedemo.ps.messages import Dense, Gradients, Receipt, SharedFlags
from densedemo.ps.queue import Result, Ticket
from densedemo.runtime import exits, watchdog
from densedemo.training.inputs import batches
from densedemo.training.learner import Learner
from densedemo.training.step.gradients import compute_gradients
from densedemo.training.step.graph import Step
from densedemo.training.step.verdict import Flags


class Worker:
    def __init__(self, engine: ServedEngine, follower: Follower, learner: Learner) -> None:
        self._engine, self._follower, self._learner = engine, follower, learner
        self._step = Step(self._graph, False, "training step")
        self._round, self._version, self._latest = 0, -1, list[Dense]()
        self._lookups: list[OutgoingGradients] = []  # as traced

    def work(self) -> NoReturn:
        """Until the follower ends the process. After SIGTERM it finishes its batch, and leaves."""
        follower, result = self._follower, None
        follower.hold_on_at_sigterm()
        while True:
            watchdog.progressed()
            is_leaving = follower.is_ending
            try:
                fields = follower.ask("take", follower.pod.index, result, is_leaving)
                result = fields and self._attempt(messages.read(Ticket, fields))
            except UnreachableError:  # the chief decides what is lost
                result, self._version = None, -1
                time.sleep(0.5)
            if is_leaving and not result:
                exits.leave(128 + signal.SIGTERM, all_workers=True)

    def _attempt(self, ticket: Ticket) -> Result:
        result, started = Result(ticket.batch, ticket.part), time.perf_counter()
        try:
            computed = self._compute(ticket)
            result.loss, result.seconds = float(computed["loss"]), time.perf_counter() - started
            receipts = self._push(ticket, computed)
            for refusal in filter(None, (each.refusal for each in receipts)):
                raise DenseDemoError(refusal)
            stalenesses = [each.staleness for each in receipts if each.staleness is not None]
            result.staleness = max(stalenesses, default=None)
            result.headroom = min(each.headroom for each in receipts)
        except UnreachableError:
            raise
        except DenseDemoError as error:
            result.error = type(error).__name__, str(error)
        except Exception as error:
            if isinstance(failure := self._engine.lookup.take_failure(), UnreachableError):
                raise failure from error
            traceback.print_exc()
            result.error = "", f"{self._follower.pod} failed with {failure or error!r}"
        finally:
            self._engine.lookup.take_failure()
        return result

    def _compute(self, ticket: Ticket) -> dict[str, Any]:
        batch = wire.unpack(ticket.data)
        if ticket.round != self._round:
            self._follow(self._follower.ask("plan"), batch)
            self._round, self._version = ticket.round, -1
        if self._version < max(ticket.oldest, 0):
            pulled = self._engine.servers.call_all("pull", lambda _: [False])
            self._keep([messages.read(Dense, fields) for fields in pulled])
        weights = np.concatenate([each.weights for each in self._latest])
        # As matrices of one row, they pass for a part of the batch.
        given = (
            batch,
            *(tf.constant(flat[np.newaxis]) for flat in (weights, self._latest[0].statistics)),
        )
        return self._step((*given, tf.constant([ticket.step], tf.int64)), Flags())

    def _push(self, ticket: Ticket, computed: dict[str, Any]) -> list[Receipt]:
        flat, statistics = (
            np.asarray(memoryview(computed[name])) for name in ("dense", "statistics")
        )
        lookups = [
            self._engine.servers.divide(
                traced.tables, *(np.asarray(memoryview(each)) for each in arrays)
            )
            for traced, arrays in zip(self._lookups, computed["rows"], strict=True)
        ]
        head = ticket.round, ticket.batch, ticket.part, ticket.parts, ticket.samples

        def share(i: int) -> list[Gradients]:
            own = self._layout.slice_of(flat, i), statistics if i == 0 else statistics[:, :0]
            return [
                Gradients(
                    *head,
                    self._latest[i].version,
                    ticket.rates,
                    [each[i] for each in lookups],
                    *own,
                    is_held=ticket.is_held,
                )
            ]

        receipts = [
            messages.read(Receipt, own) for own in self._engine.servers.call_all("push", share)
        ]
        self._keep([each.dense for each in receipts])
        return receipts

    def _keep(self, slices: list[Dense]) -> None:
        self._latest = slices
        self._version = min(each.version for each in self._latest)

    def _follow(self, plan: dict[str, Any], batch: Any) -> None:
        learner = self._learner
        for name in (
            name
            for name, value in plan["flags"].items()
            if current().state_of(SharedFlags).get(name) != value
        ):
            self._leave(f"another --{name}")
        learner.prepare(batch)
        self._layout, tables = (
            DenseLayout(learner.model, plan["dense_servers"]),
            tables_of(learner.model.weights),
        )
        trained = sorted(table.name for table in tables_of(learner.model.trainable_weights))
        if [{t.name: t.width for t in tables}, trained, self._layout.shapes()] != plan["model"]:
            self._leave("other tables or trainable weights")
        for table in tables:
            number, placement = plan["tables"][table.name]
            self._engine.servers.directory[table] = number, messages.placement_from(*placement)
        for weight, value in zip(self._layout.constants, plan["constants"], strict=True):
            weight.assign(value)

    def _leave(self, difference: str) -> NoReturn:
        """The job goes on with its other workers."""
        exits.fail(
            DenseDemoError(
                f"{self._follower.pod} has {difference} than the chief. All pods must run the same command, "
                "and build their whole model before its Trainer."
            )
        )

    def _graph(self, given: Any, flags: tf.Tensor) -> Any:
        (batch, weights, statistics, number), layout = given, self._layout
        dense.assign(layout.weights, weights[0])
        dense.assign(layout.statistics, statistics[0])
        with checks.collected([], lockstep=True) as found:
            computed = compute_gradients(self._engine, self._learner.objective, batch)
            loss, gradients = computed.loss, computed.of_weights(layout.weights)
            self._lookups = [rows for rows in computed.rows if isinstance(rows, OutgoingGradients)]
            flat, sums = dense.flatten(gradients), [each.sums for each in self._lookups]
            probes = [loss, tf.reduce_sum(flat), *(each.probe for each in self._lookups)]
            checks.report(~tf.math.is_finite([tf.add_n(probes)]), [checks.NOT_FINITE], number)
        samples = tf.cast(batches.size_of(batch), tf.float32)
        if most := self._learner.optimizer.global_clipnorm:
            norm = (
                tf.sqrt(tf.reduce_sum(tf.square(flat)) + _squares_by_row(self._lookups)) / samples
            )
            flat, *sums = (each * most / tf.maximum(norm, most) for each in (flat, *sums))
        rows = [
            (each.counts, each.keys, own) for each, own in zip(self._lookups, sums, strict=True)
        ]
        changes = samples * (dense.flatten(layout.statistics) - statistics[0])
        return {
            "loss": loss,
            "dense": flat,
            "statistics": tf.stack([statistics[0], changes]),
            "rows": rows,
            "flags": flags,
        }, found


def _squares_by_row(lookups: list[OutgoingGradients]) -> tf.Tensor:
    """A row that several lookups have read counts once, with the sum of its gradients."""
    parts: dict[Any, list[tuple[tf.Tensor, tf.Tensor]]] = {}
    for each in lookups:
        keys = buffers.by_table(each.keys, each.counts[:, 0])
        sums = buffers.matrices(
            each.sums, each.counts[:, 1], [table.width for table in each.tables]
        )
        for table, *own in zip(each.tables, keys, sums, strict=True):
            parts.setdefault(table, []).append(tuple(own))
    total = tf.constant(0.0)
    for own in parts.values():
        distinct, places = tf.unique(tf.concat([keys for keys, _ in own], 0))
        summed = tf.math.unsorted_segment_sum(
            tf.concat([sums for _, sums in own], 0), places, tf.size(distinct)
        )
        total += tf.reduce_sum(tf.square(summed))
    return total
