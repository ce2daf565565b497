"""How a row moves, given its gradient summed over the global batch. The formulas are Keras's.

Each class is the portable twin of a rule in kernels/csrc/common/rules.h. The parser and `make
gpu-check` read this file without TensorFlow, so `tf.math` and `keras.optimizers` are passed in.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from densedemo.embedding.request import Tensor
from densedemo.errors import DenseDemoError

RULES: dict[str, type["Rule"]] = {}  # every subclass, by name
ALIASES = {"plugin_adam": "lazy_adam"}
Step = tuple[Tensor, list[Tensor]]  # what the rows lose for each unit of rate, and their new state


@dataclass(frozen=True)
class Rule(ABC):
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7

    name: ClassVar[str]
    state_fill: ClassVar[float] = 0.0  # what a new row's state starts at
    in_keras: ClassVar[bool] = False  # whether `keras_optimizer` would step rows just as this does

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

    def settings(self, rate: Any, scale: Any) -> list[Any]:
        """The fields of `Step` in rules.h."""
        return [rate, scale, 1 - self.beta_1, 1 - self.beta_2, self.epsilon]


class Sgd(Rule):
    name, in_keras = "sgd", True

    def step(self, math: Any, gradients: Tensor, state: list[Tensor]) -> Step:
        return gradients, []

    def keras_optimizer(self, optimizers: Any, rate: Any) -> Any:
        return optimizers.SGD(rate)


class Adagrad(Rule):
    name, in_keras, state_fill = "adagrad", True, 0.1

    def state(self, width: int) -> dict[str, int]:
        return {"accumulator": width}

    def step(self, math: Any, gradients: Tensor, state: list[Tensor]) -> Step:
        squares = state[0] + math.square(gradients)
        return gradients / math.sqrt(squares + self.epsilon), [squares]

    def keras_optimizer(self, optimizers: Any, rate: Any) -> Any:
        return optimizers.Adagrad(rate, self.state_fill, self.epsilon)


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

    name, in_keras = "adam", True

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


def rule_named(name: str, *betas_and_epsilon: float) -> Rule:
    if not isinstance(name, str) or ALIASES.get(name, name) not in RULES:
        raise DenseDemoError(
            f"unknown optimizer {name!r}; choose from {', '.join((*RULES, *ALIASES))}."
        )
    rule = RULES[ALIASES.get(name, name)](*betas_and_epsilon)
    if not (0 <= rule.beta_1 < 1 and 0 <= rule.beta_2 < 1 and rule.epsilon > 0):
        raise DenseDemoError("beta_1 and beta_2 must lie in [0, 1), and epsilon above 0.")
    return rule
