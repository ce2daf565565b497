"""The optimizers: how a row moves, given its gradient over the global batch. The formulas are Keras's.

Each class is the portable twin of a rule in kernels/csrc/common/rules.h. The parser and `make
gpu-check` read this file without TensorFlow, so `tf.math` and `keras.optimizers` are passed in.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, ClassVar, Protocol

from densedemo.arrays import Tensor
from densedemo.errors import DenseDemoError

if TYPE_CHECKING:
    from keras.optimizers import Optimizer

DEFAULT_RULE = "lazy_rmsprop"
ALIASES = MappingProxyType({"plugin_adam": "lazy_adam"})
Step = tuple[Tensor, list[Tensor]]  # a matrix for some rows, and their new optimizer state


class TableOptions(Protocol):
    """What a `Table` says of its own training."""

    @property
    def name(self) -> str: ...
    @property
    def optimizer(self) -> str | None: ...
    @property
    def weight_decay(self) -> float | None: ...
    @property
    def l1(self) -> float: ...
    @property
    def l2(self) -> float: ...


@dataclass(frozen=True)
class Rule(ABC):
    """An optimizer's formula, with its hyperparameters."""

    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    weight_decay: float = 0.0
    l1: float = 0.0
    l2: float = 0.0

    name: ClassVar[str]
    state_fill: ClassVar[float] = 0.0  # what a new row's state starts at
    in_keras: ClassVar[bool] = False  # whether `keras_optimizer` would step rows just as this does
    steps_every_row: ClassVar[bool] = False  # and not only those of the batch
    is_proximal: ClassVar[bool] = False  # whether it applies the penalties itself
    # The rule that does just what `keras_optimizer` does, and names its state alike. With one, the
    # kernels step all dense weights in one op.
    dense_rule: ClassVar[str] = ""

    def state(self, width: int) -> dict[str, int]:
        """Returns the widths of a table's matrices of state, under their names in a checkpoint."""
        return {}

    def rate_at(self, math: ModuleType, rate: Tensor, step: Tensor) -> Tensor:
        """Returns the rate that the kernels get, with any bias correction. The float `step` counts from 1."""
        return rate

    @abstractmethod
    def step(self, math: ModuleType, gradients: Tensor, state: list[Tensor]) -> Step:
        """Returns what the rows lose for each unit of the rate, and their new state."""

    @abstractmethod
    def keras_optimizer(self, optimizers: ModuleType, rate: Tensor) -> "Optimizer":
        """Returns the Keras optimizer that steps the dense weights. `rate` may be a schedule."""

    def state_widths(self, width: int) -> list[int]:
        return list(self.state(width).values())

    def for_table(self, table: TableOptions) -> "Rule":
        """Returns this rule with whatever the table overrides. It refuses options that would do nothing."""
        decay = self.weight_decay if table.weight_decay is None else table.weight_decay
        name = table.optimizer or self.name
        rule = rule_named(name, self.beta_1, self.beta_2, self.epsilon, decay, table.l1, table.l2)
        if rule.is_proximal and rule.weight_decay:
            raise DenseDemoError(
                f"{rule.name} computes weights anew in each step, so weight decay would do nothing to "
                f"table {table.name!r}. Give the table a weight decay of 0, and an l2 penalty."
            )
        if rule.l1 and not rule.is_proximal:
            raise DenseDemoError(
                f"table {table.name!r} has an l1 penalty, which only the optimizer ftrl applies."
            )
        return rule

    def apply(
        self,
        math: ModuleType,
        values: Tensor,
        gradients: Tensor,
        state: list[Tensor],
        step: "RowStep",
    ) -> Step:
        """Returns the rows and their state after a step, with the L2 penalty and weight decay."""
        gradients = gradients + 2 * self.l2 * values if self.l2 else gradients
        direction, state = self.step(math, gradients, state)
        values = values - step.decay * values if self.weight_decay else values
        return values - step.rate * direction, state


@dataclass(frozen=True, eq=False)
class RowStep:
    """How the rows of some tables, or the dense weights, move in one step. It is in host memory."""

    rule: Rule
    rate: Tensor  # from `Rule.rate_at`
    decay: Tensor = 0.0  # the part of itself that a row loses

    @classmethod
    def of(cls, math: ModuleType, rule: Rule, rate: Tensor, step: Tensor) -> "RowStep":
        decay = rate * rule.weight_decay if rule.weight_decay else 0.0
        return cls(rule, rule.rate_at(math, rate, step), decay)

    def settings(self) -> list[Tensor]:
        """Returns the numbers that `StepFrom` in rules.h takes."""
        rule = self.rule
        betas = 1 - rule.beta_1, 1 - rule.beta_2
        return [self.rate, *betas, rule.epsilon, rule.l1, 2 * rule.l2, self.decay]


class Sgd(Rule):
    name = "sgd"
    in_keras = True
    dense_rule = "sgd"

    def step(self, math: ModuleType, gradients: Tensor, state: list[Tensor]) -> Step:
        return gradients, []

    def keras_optimizer(self, optimizers: ModuleType, rate: Tensor) -> "Optimizer":
        return optimizers.SGD(rate)


class Adagrad(Rule):
    name = "adagrad"
    in_keras = True
    dense_rule = "adagrad"
    state_fill = 0.1

    def state(self, width: int) -> dict[str, int]:
        return {"accumulator": width}

    def step(self, math: ModuleType, gradients: Tensor, state: list[Tensor]) -> Step:
        squares = state[0] + math.square(gradients)
        return gradients / math.sqrt(squares + self.epsilon), [squares]

    def keras_optimizer(self, optimizers: ModuleType, rate: Tensor) -> "Optimizer":
        return optimizers.Adagrad(rate, Adagrad.state_fill, self.epsilon)


class RowwiseAdagrad(Adagrad):
    """Keeps one accumulator a row, of the mean squared gradient."""

    name = "rowwise_adagrad"
    in_keras = False

    def state(self, width: int) -> dict[str, int]:
        return {"row_accumulator": 1}

    def step(self, math: ModuleType, gradients: Tensor, state: list[Tensor]) -> Step:
        squares = state[0] + math.reduce_mean(math.square(gradients), 1, keepdims=True)
        return gradients / math.sqrt(squares + self.epsilon), [squares]


class Adam(Rule):
    """Steps every row of the table, in the batch or not."""

    name = "adam"
    steps_every_row = True
    in_keras = True
    dense_rule = "adam"

    def state(self, width: int) -> dict[str, int]:
        return {"momentum": width, "velocity": width}

    def rate_at(self, math: ModuleType, rate: Tensor, step: Tensor) -> Tensor:
        return rate * (math.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step))

    def step(self, math: ModuleType, gradients: Tensor, state: list[Tensor]) -> Step:
        momentum = state[0] + (gradients - state[0]) * (1 - self.beta_1)
        velocity = state[1] + (math.square(gradients) - state[1]) * (1 - self.beta_2)
        return momentum / (math.sqrt(velocity) + self.epsilon), [momentum, velocity]

    def keras_optimizer(self, optimizers: ModuleType, rate: Tensor) -> "Optimizer":
        return optimizers.Adam(rate, self.beta_1, self.beta_2, self.epsilon)


class LazyAdam(Adam):
    """Steps only the rows of the batch, with the global step's bias correction."""

    name = "lazy_adam"
    steps_every_row = False
    in_keras = False


class LazyRmsprop(Adam):
    """Lazy Adam without momentum. The dense weights keep theirs.

    Adam spreads a gradient over the steps that follow, which a row that is seldom seen does not take.
    """

    name = "lazy_rmsprop"
    steps_every_row = False
    in_keras = False

    def state(self, width: int) -> dict[str, int]:
        return {"velocity": width}

    def rate_at(self, math: ModuleType, rate: Tensor, step: Tensor) -> Tensor:
        return rate * math.sqrt(1 - self.beta_2**step)

    def step(self, math: ModuleType, gradients: Tensor, state: list[Tensor]) -> Step:
        velocity = state[0] + (math.square(gradients) - state[0]) * (1 - self.beta_2)
        return gradients / (math.sqrt(velocity) + self.epsilon), [velocity]


class Ftrl(Adagrad):
    """FTRL-Proximal (McMahan et al., 2013). It would zero a dense layer's start, so those get Adagrad."""

    name = "ftrl"
    in_keras = False
    is_proximal = True
    state_fill = 0.0

    def state(self, width: int) -> dict[str, int]:
        return {"squares": width, "linear": width}

    def apply(
        self,
        math: ModuleType,
        values: Tensor,
        gradients: Tensor,
        state: list[Tensor],
        step: RowStep,
    ) -> Step:
        # The formulas divide by the rate. At a rate of 0 they get a 1, and their result is dropped.
        moves = math.sign(step.rate)
        rate = step.rate + (1 - moves)
        gradients = gradients * moves
        squares = state[0] + math.square(gradients)
        before, after = (math.sqrt(each + Adagrad.state_fill) for each in (state[0], squares))
        linear = state[1] + gradients - math.square(gradients) / (after + before) / rate * values
        clipped = math.minimum(math.maximum(linear, -self.l1), self.l1)
        new = (clipped - linear) / (after / rate + 2 * self.l2)
        return moves * new + (1 - moves) * values, [squares, linear]


_ALL_RULES = (Sgd, Adagrad, RowwiseAdagrad, Adam, LazyAdam, LazyRmsprop, Ftrl)
RULES = MappingProxyType({rule.name: rule for rule in _ALL_RULES})


def rule_named(name: str, *numbers: float) -> Rule:
    """Returns the rule with this name, whose fields are `numbers`."""
    if not isinstance(name, str) or ALIASES.get(name, name) not in RULES:
        raise DenseDemoError(
            f"unknown optimizer {name!r}; choose from {', '.join((*RULES, *ALIASES))}."
        )
    rule = RULES[ALIASES.get(name, name)](*numbers)
    if not (0 <= rule.beta_1 < 1 and 0 <= rule.beta_2 < 1 and rule.epsilon > 0):
        raise DenseDemoError("beta_1 and beta_2 must lie in [0, 1), and epsilon above 0.")
    if not 0 <= rule.weight_decay < float("inf"):
        raise DenseDemoError(f"weight_decay must be 0 or more, not {rule.weight_decay}.")
    return rule
