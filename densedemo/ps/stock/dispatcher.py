"""The chief of `--tf`, which schedules steps on plain variables through TensorFlow's ClusterCoordinator."""

from collections import deque
from itertools import cycle

import keras
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.baselines.plain import apply_rule
from densedemo.embedding import checks
from densedemo.embedding.anchor import Anchor, tables_of
from densedemo.errors import SharedError
from densedemo.layers.seeds import seeds_of
from densedemo.ps.chief.dispatcher import Dispatcher, DispatchOptions
from densedemo.ps.chief.draws import Draws
from densedemo.ps.cluster.errors import UnreachableError
from densedemo.ps.dense import DenseLayout
from densedemo.ps.stock.strategy import StrategyEngine
from densedemo.runtime import watchdog
from densedemo.training.inputs import batches
from densedemo.training.learner import Learner
from densedemo.training.step.dense import slots_of
from densedemo.training.step.gradients import compute_gradients

_UNREACHABLE = (tf.errors.UnavailableError, tf.errors.CancelledError, tf.errors.AbortedError)


class StockDispatcher(Dispatcher):
    """A driver under which each dense weight lies whole on one server, with its state.

    The workers compute the usual gradients, and apply them to the servers' variables with no lock.
    """

    def __init__(self, workers: int, learner: Learner, options: DispatchOptions) -> None:
        # These steps apply whatever they meet, so the keys are checked beforehand.
        super().__init__(learner, options, checks_keys=True)
        engine = learner.context.engine
        assert isinstance(engine, StrategyEngine)
        self._stock_engine = engine
        self._draws = Draws(learner, seeds_of)
        self._most_in_flight = 2 * workers
        if options.sync and workers > 1:
            self._idle_warning.warn(
                "ParameterServerStrategy cannot divide a batch, so each synchronous step of --tf runs "
                "on one worker."
            )
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(engine.strategy)
        self._scheduled: deque[tf.distribute.coordinator.RemoteValue] = deque()
        self._function: tf.types.experimental.ConcreteFunction | None = None
        self._pace = watchdog.Pace.LONG  # It stays so until the workers have the graph.
        # By a weight's id: the servers' variables for it and then for its optimizer state.
        self._remote: dict[int, list[tf.Variable]] = {}
        # Each of the chief's variables, with its copy on a server.
        self._copies: list[tuple[keras.Variable, tf.Variable]] = []

    def _begin_round(self) -> None:
        self._update = self._learner.optimizer.update_on(self._stock_engine)
        self._layout = DenseLayout(self._learner.model)
        self._count = int(self._update.iterations)
        self._draws.begin_round(self._count)
        if not self._copies:
            self._create_remote_variables()
        for local, remote in self._copies:
            remote.assign(local.value)

    def _create_remote_variables(self) -> None:
        """Deals the dense weights out to the servers in turn."""
        layout = self._layout
        trained = zip(layout.weights, *slots_of(self._update.dense_optimizer).values(), strict=True)
        others = [(weight,) for weight in (*layout.statistics, *layout.constants)]
        for group, device in zip([*trained, *others], cycle(self._stock_engine.store.devices)):
            with tf.device(device):
                remotes = [tf.Variable(local.numpy(), False) for local in group]
            self._remote[id(group[0])] = remotes
            self._copies += zip(group, remotes, strict=True)

    def _end_round(self) -> None:
        while self._scheduled:
            self._await_loss()
        for local, remote in self._copies:
            local.assign(remote.numpy())
        for counter in (self._update.iterations, self._update.dense_optimizer.iterations):
            counter.assign(self._count)
        self._draws.end_round(self._count)

    def _is_idle(self) -> bool:
        return bool(self._coordinator.done())

    def _can_take_more(self) -> bool:
        return len(self._scheduled) < self._most_in_flight

    def _send(self, batch: Nest) -> None:
        rates = self._update.rates
        self._update.iterations.assign(self._count)
        seeds = tf.constant(self._draws.before(self._count, batch), tf.int64)
        self._count += 1
        tables = tables_of(self._learner.model.trainable_weights)
        stated = list(dict.fromkeys(table.learning_rate for table in tables))
        numbers = tf.stack([float(self._count), rates.main(), *map(rates.of_tables, stated)])
        if self._function is None:
            step = tf.function(lambda *args: self._step(stated, *args), autograph=False)
            self._function = step.get_concrete_function(batches.spec_of(batch), numbers, seeds)
        self._scheduled.append(self._coordinator.schedule(self._function, (batch, numbers, seeds)))

    def _step(
        self, stated: list[float | None], batch: Nest, numbers: Tensor, seeds: Tensor
    ) -> Nest:
        """Traces a worker's step, which returns the mean loss and what its checks have found.

        `numbers` has the step's number, the dense weights' rate, and the rate for each of `stated`.
        """
        engine, layout = self._stock_engine, self._layout
        number, dense_rate, *table_rates = tf.unstack(numbers)
        weights = [*layout.weights, *layout.statistics, *layout.constants]
        values = [(weight, self._remote[id(weight)][0].read_value()) for weight in weights]
        values += [(w, tf.zeros([])) for w in self._learner.model.weights if isinstance(w, Anchor)]
        values += [
            (seed, tf.cast(seeds[i], seed.dtype)) for i, seed in enumerate(self._draws.seeds)
        ]
        with (
            checks.collected([]) as self._checks,
            keras.StatelessScope(values, collect_losses=True) as scope,
        ):
            gradients = compute_gradients(engine, self._learner.objective, batch, scope=scope)
            has_diverged = ~tf.math.is_finite([gradients.loss])
            checks.report(has_diverged, [checks.NOT_FINITE], tf.cast([number - 1], tf.int64))

        scale = 1 / gradients.samples
        for weight, gradient in zip(
            layout.weights, gradients.of_weights(layout.weights), strict=True
        ):
            remotes = self._remote[id(weight)]
            apply_rule(self._update.rule, remotes, gradient * scale, dense_rate, number)
        for weight in layout.statistics:
            self._remote[id(weight)][0].assign(scope.get_current_value(weight))
        rate_of = dict(zip(stated, table_rates, strict=True))
        tables = [table for lookup in gradients.rows for table in lookup.tables]
        rules = {
            table: (engine.catalog.rules[table], rate_of[table.learning_rate]) for table in tables
        }
        engine.updater.update(gradients.rows, rules, number, scale)
        return gradients.loss * scale, [(check.failed, check.values) for check in self._checks]

    def _await_loss(self) -> None:
        try:
            with watchdog.phase("training step", self._pace):
                loss, findings = self._scheduled.popleft().fetch()
        except _UNREACHABLE as error:
            raise UnreachableError(
                f"a task does not answer ({error.message.splitlines()[0]})."
            ) from error
        try:
            for check, (failed, values) in zip(self._checks, findings, strict=True):
                checks.Check(tf.constant(failed), values, check.problems).raise_if_failed()
        except SharedError:
            self._abandon_round("--tf has applied a bad batch")
            raise
        self._pace = watchdog.Pace.BRIEF
        self._note_done(float(loss))

    def _drop_unsent(self) -> None:
        """Does nothing, because the coordinator begins every batch that it is given."""
