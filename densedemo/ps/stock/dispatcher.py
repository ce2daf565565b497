"""The chief of `--tf`, which schedules steps on plain variables through TensorFlow's ClusterCoordinator."""

from collections import deque
from itertools import cycle
from typing import Any

import keras
import tensorflow as tf

from densedemo.baselines.plain import apply_rule
from densedemo.embedding import checks
from densedemo.embedding.anchor import Anchor, tables_of
from densedemo.errors import SharedError, UnreachableError
from densedemo.ps.dense import DenseLayout
from densedemo.ps.dispatch import Dispatcher, Options
from densedemo.ps.learner import Learner
from densedemo.ps.screening import KeyScreen
from densedemo.ps.stock.strategy import StrategyEngine
from densedemo.runtime import watchdog
from densedemo.training.inputs import batches
from densedemo.training.step.dense import slots_of


class StockDispatcher(Dispatcher):
    """Each dense weight lies whole on one server, with its state. Steps take no locks."""

    def __init__(
        self, engine: StrategyEngine, workers: int, learner: Learner, options: Options
    ) -> None:
        super().__init__(engine, learner, options)
        self._plain, self._window = engine, 2 * workers
        self._screen = KeyScreen(learner.model)  # its steps change weights whatever they meet
        if options.sync and workers > 1:
            self._idleness.warn(
                "ParameterServerStrategy cannot divide a batch, so each synchronous step of --tf runs "
                "on one worker."
            )
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(engine.strategy)
        self._scheduled, self._function = deque[Any](), None
        self._pace = watchdog.Pace.LONG  # until the workers have the graph
        self._copies: list[tuple[Any, tf.Variable]] = []  # the chief's variables, and the servers'

    def _begin_round(self) -> None:
        self._update = update = self._learner.optimizer.update_on(self._plain)
        self._layout, self._count = DenseLayout(self._learner.model, 1), int(update.iterations)
        if not self._copies:
            slots, devices = (
                slots_of(update.dense_optimizer).values(),
                cycle(self._plain.store.devices),
            )
            others = [[weight] for weight in (*self._layout.statistics, *self._layout.constants)]
            self._groups = []
            for group in [*zip(self._layout.weights, *slots, strict=True), *others]:
                with tf.device(next(devices)):
                    self._groups.append([tf.Variable(own.numpy(), False) for own in group])
                self._copies += zip(group, self._groups[-1], strict=True)
        for own, remote in self._copies:
            remote.assign(own.value)

    def _end_round(self) -> None:
        while self._scheduled:
            self._await_one()
        for own, remote in self._copies:
            own.assign(remote.numpy())
        for counter in (self._update.iterations, self._update.dense_optimizer.iterations):
            counter.assign(self._count)

    def _is_quiet(self) -> bool:
        return bool(self._coordinator.done())

    def _can_take_more(self) -> bool:
        return len(self._scheduled) < self._window

    def _send(self, batch: Any) -> None:
        rates = self._update.rates
        self._update.iterations.assign(self._count)
        self._count += 1
        stated = dict.fromkeys(
            table.learning_rate for table in tables_of(self._learner.model.trainable_weights)
        )
        numbers = tf.stack([float(self._count), rates.main(), *map(rates.of_tables, stated)])
        if self._function is None:
            step = tf.function(lambda *given: self._step(list(stated), *given), autograph=False)
            self._function = step.get_concrete_function(batches.spec_of(batch), numbers)
        self._scheduled.append(self._coordinator.schedule(self._function, (batch, numbers)))

    def _step(self, stated: list[float | None], batch: Any, numbers: tf.Tensor) -> Any:
        (count, rate, *own), layout, rule = tf.unstack(numbers), self._layout, self._update.rule
        weights = [*layout.weights, *layout.statistics, *layout.constants]
        read = [
            (weight, group[0].read_value())
            for weight, group in zip(weights, self._groups, strict=True)
        ]
        anchors = [(w, tf.zeros([])) for w in self._learner.model.weights if isinstance(w, Anchor)]
        with (
            checks.collected([]) as self._checks,
            keras.StatelessScope(read + anchors, collect_losses=True) as scope,
        ):
            loss, gradients, rows = self._learner.gradients(self._plain, batch, scope)
            checks.report(
                ~tf.math.is_finite([loss]), [checks.NOT_FINITE], tf.cast([count - 1], tf.int64)
            )
        scale = 1 / tf.cast(batches.size_of(batch), tf.float32)
        for group, gradient in zip(self._groups, gradients, strict=False):
            apply_rule(rule, group, gradient * scale, rate, count)
        for (weight, _), (remote, *_) in list(zip(read, self._groups, strict=True))[
            len(gradients) :
        ][: len(layout.statistics)]:
            remote.assign(scope.get_current_value(weight))
        rules = {
            t: (self._plain.catalog.rules[t], own[stated.index(t.learning_rate)])
            for each in rows
            for t in each.tables
        }
        self._plain.updater.update(rows, rules, count, scale)
        return loss * scale, [(check.failed, check.values) for check in self._checks]

    def _await_one(self) -> None:
        try:
            with watchdog.phase("training step", self._pace):
                loss, verdicts = self._scheduled.popleft().fetch()
        except (
            tf.errors.UnavailableError,
            tf.errors.CancelledError,
            tf.errors.AbortedError,
        ) as error:
            raise UnreachableError(
                f"a task does not answer ({error.message.splitlines()[0]})."
            ) from error
        try:
            for check, (failed, values) in zip(self._checks, verdicts, strict=True):
                checks.Check(tf.constant(failed), values, check.problems).raise_if_failed()
        except SharedError:
            self._is_in_a_round, self._damage = False, "--tf has applied a bad batch"
            raise
        self._pace = watchdog.Pace.BRIEF
        self._done(float(loss))

    def _forget_waiting(self) -> None:
        """All that it is given is begun."""
