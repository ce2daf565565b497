"""How a row moves, given its gradient summed over the global batch. The formulas are Keras's.

Each class is the portable twin of a rule in kernels/csrc/common/rules.h. The parser and `make
gpu-check` read this file without TensorFlow, so `tf.math` and `keras.optimizers` are passed in.
"""

from abc import ABC, abstractmethod
from dataclasses import astuple, dataclass
from typing import Any, ClassVar, Protocol, TypeAlias

from densedemo.errors import DenseDemoError

Tensor: TypeAlias = Any
RULES: dict[str, type["Rule"]] = {}  # every subclass, by name
DEFAULT_RULE = "lazy_rmsprop"
ALIASES = {"plugin_adam": "lazy_adam"}
Step = tuple[Tensor, list[Tensor]]  # what the rows lose for each unit of rate, and their new state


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
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    weight_decay: float = 0.0
    l1: float = 0.0
    l2: float = 0.0

    name: ClassVar[str]
    state_fill: ClassVar[float] = 0.0  # what a new row's state starts at
    in_keras: ClassVar[bool] = False  # whether `keras_optimizer` would step rows just as this does
    is_proximal: ClassVar[bool] = False  # whether it applies the penalties itself
    # The rule that does just what `keras_optimizer` does, and names its state alike. With one, the
    # kernels step all dense weights in one op.
    dense_rule: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        RULES[cls.name] = cls

    def state(self, width: int) -> dict[str, int]:
        """The widths of a table's matrices of state, under their names in a checkpoint."""
        return {}

    def rate_at(self, math: Any, rate: Tensor, step: Tensor) -> Tensor:
        """The rate that the kernels get. `step` is a float, and counts from 1."""
        return rate

    @abstractmethod
    def step(self, math: Any, gradients: Tensor, state: list[Tensor]) -> Step: ...

    @abstractmethod
    def keras_optimizer(self, optimizers: Any, rate: Any) -> Any:
        """The one that steps the dense weights."""

    def state_widths(self, width: int) -> list[int]:
        return list(self.state(width).values())

    def for_table(self, table: TableOptions) -> "Rule":
        """This rule, as far as the table has none of its own."""
        decay = self.weight_decay if table.weight_decay is None else table.weight_decay
        rule = rule_named(
            table.optimizer or self.name, *astuple(self)[:3], decay, table.l1, table.l2
        )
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

    def moved(
        self, math: Any, values: Tensor, gradients: Tensor, state: list[Tensor], step: "RowStep"
    ) -> tuple[Tensor, list[Tensor]]:
        """The rows and their state after a step."""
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
    def of(cls, math: Any, rule: Rule, rate: Tensor, step: Tensor) -> "RowStep":
        decay = rate * rule.weight_decay if rule.weight_decay else 0.0
        return cls(rule, rule.rate_at(math, rate, step), decay)

    def settings(self) -> list[Any]:
        """What `StepFrom` in rules.h takes."""
        rule = self.rule
        betas = 1 - rule.beta_1, 1 - rule.beta_2
        return [self.rate, *betas, rule.epsilon, rule.l1, 2 * rule.l2, self.decay]


class Sgd(Rule):
    name, in_keras, dense_rule = "sgd", True, "sgd"

    def step(self, math: Any, gradients: Tensor, state: list[Tensor]) -> Step:
        return gradients, []

    def keras_optimizer(self, optimizers: Any, rate: Any) -> Any:
        return optimizers.SGD(rate)


class Adagrad(Rule):
    name, in_keras, dense_rule, state_fill = "adagrad", True, "adagrad", 0.1

    def state(self, width: int) -> dict[str, int]:
        return {"accumulator": width}

    def step(self, math: Any, gradients: Tensor, state: list[Tensor]) -> Step:
        squares = state[0] + math.square(gradients)
        return gradients / math.sqrt(squares + self.epsilon), [squares]

    def keras_optimizer(self, optimizers: Any, rate: Any) -> Any:
        return optimizers.Adagrad(rate, Adagrad.state_fill, self.epsilon)


class RowwiseAdagrad(Adagrad):
    """Keeps one accumulator a row, of the mean squared gradient."""

    name, in_keras = "rowwise_adagrad", False

    def state(self, width: int) -> dict[str, int]:
        return {"row_accumulator": 1}

    def step(self, math: Any, gradients: Tensor, state: list[Tensor]) -> Step:
        squares = state[0] + math.reduce_mean(math.square(gradients), 1, keepdims=True)
        return gradients / math.sqrt(squares + self.epsilon), [squares]


class Adam(Rule):
    """Steps every row of the table, in the batch or not."""

    name, in_keras, dense_rule = "adam", True, "adam"

    def state(self, width: int) -> dict[str, int]:
        return {"momentum": width, "velocity": width}

    def rate_at(self, math: Any, rate: Tensor, step: Tensor) -> Tensor:
        return rate * (math.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step))

    def step(self, math: Any, gradients: Tensor, state: list[Tensor]) -> Step:
        momentum = state[0] + (gradients - state[0]) * (1 - self.beta_1)
        velocity = state[1] + (math.square(gradients) - state[1]) * (1 - self.beta_2)
        return momentum / (math.sqrt(velocity) + self.epsilon), [momentum, velocity]

    def keras_optimizer(self, optimizers: Any, rate: Any) -> Any:
        return optimizers.Adam(rate, self.beta_1, self.beta_2, self.epsilon)


class LazyAdam(Adam):
    """Steps only the rows of the batch, with the global step's bias correction."""

    name, in_keras = "lazy_adam", False


class LazyRmsprop(Adam):
    """Lazy Adam without momentum. The dense weights keep theirs.

    Adam spreads a gradient over the steps that follow, which a row that is seldom seen does not take.
    """

    name, in_keras = "lazy_rmsprop", False

    def state(self, width: int) -> dict[str, int]:
        return {"velocity": width}

    def rate_at(self, math: Any, rate: Tensor, step: Tensor) -> Tensor:
        return rate * math.sqrt(1 - self.beta_2**step)

    def step(self, math: Any, gradients: Tensor, state: list[Tensor]) -> Step:
        velocity = state[0] + (math.square(gradients) - state[0]) * (1 - self.beta_2)
        return gradients / (math.sqrt(velocity) + self.epsilon), [velocity]


class Ftrl(Adagrad):
    """FTRL-Proximal (McMahan et al., 2013). It would zero a dense layer's start, so those get Adagrad."""

    name, in_keras, is_proximal, state_fill = "ftrl", False, True, 0.0

    def state(self, width: int) -> dict[str, int]:
        return {"squares": width, "linear": width}

    def moved(
        self, math: Any, values: Tensor, gradients: Tensor, state: list[Tensor], step: RowStep
    ) -> tuple[Tensor, list[Tensor]]:
        moves = math.sign(step.rate)  # the formulas divide by the rate
        rate, gradients = step.rate + (1 - moves), gradients * moves
        squares = state[0] + math.square(gradients)
        before, after = (math.sqrt(each + Adagrad.state_fill) for each in (state[0], squares))
        linear = state[1] + gradients - math.square(gradients) / (after + before) / rate * values
        clipped = math.minimum(math.maximum(linear, -self.l1), self.l1)
        new = (clipped - linear) / (after / rate + 2 * self.l2)
        return moves * new + (1 - moves) * values, [squares, linear]


def rule_named(name: str, *numbers: float) -> Rule:
    """`numbers` are the fields of `Rule`."""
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
