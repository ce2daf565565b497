"""The worker's role. It takes batches from the chief, looks keys up on the servers, and pushes gradients."""

import signal
import time
import traceback
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import numpy as np
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.embedding import checks
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError, DivergedError
from densedemo.kernels import buffers
from densedemo.kernels.interface import all_of
from densedemo.layers.seeds import shared_seeds
from densedemo.ps import dense, packing
from densedemo.ps.cluster.encoding import as_array
from densedemo.ps.cluster.errors import UnreachableError
from densedemo.ps.cluster.rpc import Peer
from densedemo.ps.communicator import FollowerCommunicator
from densedemo.ps.dense import DenseLayout
from densedemo.ps.engine import OutgoingGradients, ServedEngine
from densedemo.ps.messages import DenseSlice, Gradients, PushReply, RoundPlan, WorkItem, WorkResult
from densedemo.ps.queue import WorkQueue
from densedemo.ps.server.service import Server
from densedemo.runtime import exits, watchdog
from densedemo.training.diagnosis import diagnosing
from densedemo.training.learner import Learner
from densedemo.training.step.gradients import compute_gradients
from densedemo.training.step.graph import Step
from densedemo.training.step.verdict import Flags


class _Outputs(NamedTuple):
    """What a worker's graph returns."""

    loss: Tensor
    task_losses: dict[str, Tensor]
    unclipped_squares: list[Tensor]  # As in `WorkResult`.
    dense: Tensor
    statistics: Tensor  # As in `messages.Gradients`.
    rows: list[tuple[Tensor, Tensor, Tensor]]  # Each lookup's counts, keys and gradients.


class Worker:
    """Computes the gradients of one `WorkItem` after another.

    Args:
        shared_flags: the runner's flags that must equal the chief's.
    """

    def __init__(
        self,
        comm: FollowerCommunicator,
        engine: ServedEngine,
        learner: Learner,
        shared_flags: Mapping[str, str],
    ) -> None:
        self._pod = comm.pod
        self._follower = comm.follower
        self._engine = engine
        self._learner = learner
        self._shared_flags = shared_flags
        address, seconds = comm.pod.cluster["chief"][0], watchdog.timeout() / 2
        self._chief = Peer(address, "the chief", seconds, comm.credentials, comm.follower.session)
        self._step = Step(self._graph, False, "training step")
        self._round = 0
        self._slices: list[DenseSlice] = []  # The latest from each server, if they can be trusted.
        self._tables_by_lookup: list[list[Table]] = []  # As last traced.

    def work(self) -> NoReturn:
        """Works until the follower ends the process. After SIGTERM it finishes its batch, and leaves."""
        self._follower.defer_sigterm()
        result: WorkResult | None = None
        while True:
            watchdog.progressed()
            is_leaving = self._follower.is_ending
            try:
                item = self._chief.call(WorkQueue.take, self._pod.index, result, is_leaving)
                result = self._attempt(item) if item else None
            except UnreachableError:  # It is for the chief to decide what is lost.
                result = None
                self._slices = []
                time.sleep(0.5)
            if is_leaving and not result:
                exits.leave(128 + signal.SIGTERM, all_workers=True)

    def _attempt(self, item: WorkItem) -> WorkResult:
        """Returns the item's result. That includes any error but one of a pod that cannot be reached."""
        result, started = WorkResult(item.batch, item.part), time.perf_counter()
        try:
            outputs = self._compute(item)
            result.loss = float(outputs.loss)
            result.task_losses = {name: float(loss) for name, loss in outputs.task_losses.items()}
            result.unclipped_squares = list(map(float, outputs.unclipped_squares))
            result.seconds = time.perf_counter() - started
            replies = self._push(item, outputs)
        except UnreachableError:
            raise
        except DenseDemoError as error:
            result.error = str(error)
            result.has_diverged = isinstance(error, DivergedError)
        except Exception as error:
            cause = self._engine.lookup.take_failure()
            if isinstance(cause, UnreachableError):
                raise cause from error
            traceback.print_exc()
            result.error = f"{self._pod.name} failed with {cause or error!r}"
        else:
            result.error = next((reply.refusal for reply in replies if reply.refusal), None)
            reported = [reply.staleness for reply in replies if reply.staleness is not None]
            result.staleness = max(reported, default=None)
            result.batches_until_full = min(reply.batches_until_full for reply in replies)
        finally:
            self._engine.lookup.take_failure()
        return result

    def _compute(self, item: WorkItem) -> _Outputs:
        batch = packing.unpack(item.data)
        if item.round != self._round:
            self._adopt(self._chief.call(WorkQueue.plan), batch)
            self._round = item.round
            self._slices = []
        if not self._slices or min(share.version for share in self._slices) < item.min_version:
            servers = self._engine.servers
            self._slices = servers.call_all(lambda _, peer: peer.start(Server.pull, False))
        weights = np.concatenate([share.weights for share in self._slices])
        # With a first dimension of 1, the four further inputs pass for parts of the batch.
        inputs = (
            batch,
            tf.constant(weights[np.newaxis]),
            tf.constant(self._slices[0].statistics[np.newaxis]),
            tf.constant([item.step], tf.int64),
            tf.constant(item.seeds, tf.int64, [1, len(item.seeds), 2]),
        )
        with diagnosing(self._learner, batch):
            outputs: _Outputs = self._step(inputs, Flags())
        return outputs

    def _push(self, item: WorkItem, outputs: _Outputs) -> list[PushReply]:
        servers = self._engine.servers
        flat, statistics = as_array(outputs.dense), as_array(outputs.statistics)
        lookups = [
            servers.divide(tables, *map(as_array, tensors))
            for tables, tensors in zip(self._tables_by_lookup, outputs.rows, strict=True)
        ]

        def share_of(server: int) -> Gradients:
            return Gradients(
                round=item.round,
                batch=item.batch,
                part=item.part,
                parts=item.parts,
                samples=item.samples,
                needs_commit=item.needs_commit,
                rates=item.rates,
                version=self._slices[server].version,
                lookups=[by_server[server] for by_server in lookups],
                dense=self._layout.slice_of(flat, server),
                statistics=statistics if server == 0 else statistics[:, :0],
            )

        replies = servers.call_all(lambda i, peer: peer.start(Server.push, share_of(i)))
        self._slices = [reply.dense for reply in replies]
        return replies

    def _adopt(self, plan: RoundPlan, batch: Nest) -> None:
        """Builds the model, checks it against the chief's, and learns where its tables are."""
        model = self._learner.model
        for name, value in plan.flags.items():
            if self._shared_flags.get(name) != value:
                self._leave(f"another --{name}")
        self._learner.prepare(batch)
        if dense.signature_of(model) != plan.model:
            self._leave("other tables or trainable weights")
        self._layout = DenseLayout(model, plan.dense_servers)
        for table in tables_of(model.weights):
            number, placement = plan.tables[table.name]
            self._engine.servers.directory[table] = number, placement.build()
        for weight, constant in zip(self._layout.constants, plan.constants, strict=True):
            weight.assign(constant)

    def _leave(self, difference: str) -> NoReturn:
        """Ends this process with an error. The job goes on with its other workers."""
        exits.fail(
            DenseDemoError(
                f"{self._pod.name} has {difference} than the chief. All pods must run the same command, "
                "and build their whole model before its Trainer."
            )
        )

    def _graph(self, inputs: Nest, flags: Tensor) -> tuple[_Outputs, list[checks.Check]]:
        batch, weights, statistics, step, seeds = inputs
        layout = self._layout
        dense.assign(layout.weights, weights[0])
        dense.assign(layout.statistics, statistics[0])
        for i, seed in enumerate(shared_seeds(self._learner.model)):
            seed.assign(seeds[0, i])
        with checks.collected([], lockstep=True) as found:
            gradients = compute_gradients(self._engine, self._learner.objective, batch)
            lookups = all_of(OutgoingGradients, gradients.rows)
            flat = dense.flatten(gradients.of_weights(layout.weights))
            finiteness = [
                gradients.loss,
                tf.reduce_sum(flat),
                *(lookup.finiteness for lookup in lookups),
            ]
            checks.report(~tf.math.is_finite([tf.add_n(finiteness)]), [checks.NOT_FINITE], step)
        self._tables_by_lookup = [list(lookup.tables) for lookup in lookups]
        sums = [lookup.sums for lookup in lookups]
        unclipped = []
        if limit := self._learner.optimizer.global_clipnorm:
            dense_squares = tf.reduce_sum(tf.square(flat))
            norm = tf.sqrt(dense_squares + _squared_norm(lookups)) / gradients.samples
            unclipped = [dense_squares / gradients.samples**2, norm**2]
            flat, *sums = (part * limit / tf.maximum(norm, limit) for part in (flat, *sums))
        rows = [
            (lookup.counts, lookup.keys, part) for lookup, part in zip(lookups, sums, strict=True)
        ]
        changes = gradients.samples * (dense.flatten(layout.statistics) - statistics[0])
        losses = gradients.loss, dict(gradients.task_losses)
        return _Outputs(*losses, unclipped, flat, tf.stack([statistics[0], changes]), rows), found


def _squared_norm(lookups: list[OutgoingGradients]) -> Tensor:
    """Returns that of the rows' gradients. A row that several lookups read counts once, with their sum."""
    keys_by_table = defaultdict[Table, list[Tensor]](list)
    sums_by_table = defaultdict[Table, list[Tensor]](list)
    for lookup in lookups:
        widths = [table.width for table in lookup.tables]
        all_keys = buffers.by_table(lookup.keys, lookup.counts[:, 0])
        all_sums = buffers.matrices(lookup.sums, lookup.counts[:, 1], widths)
        for table, keys, sums in zip(lookup.tables, all_keys, all_sums, strict=True):
            keys_by_table[table].append(keys)
            sums_by_table[table].append(sums)
    total = tf.constant(0.0)
    for table, keys in keys_by_table.items():
        distinct, places = tf.unique(tf.concat(keys, 0))
        sums = tf.concat(sums_by_table[table], 0)
        by_row = tf.math.unsorted_segment_sum(sums, places, tf.size(distinct))
        total += tf.reduce_sum(tf.square(by_row))
    return total
