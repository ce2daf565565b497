"""What the kernels must compute, in float64 NumPy on whole tables."""

import numpy as np

from densedemo.arrays import Array
from densedemo.hashing import initial_values
from densedemo.kernels.requests import Request
from densedemo.kernels.rules import Rule
from densedemo.kernels.tables import TableSpec


def bag_count(request: Request) -> int:
    return len(request.keys) if request.splits is None else len(request.splits) - 1


def bag_of_key(request: Request) -> Array:
    sizes = 1 if request.splits is None else np.diff(request.splits)
    return np.repeat(np.arange(bag_count(request)), sizes)


def weights_of(request: Request) -> Array:
    return np.ones(len(request.keys)) if request.weights is None else request.weights.astype(float)


def bag_factors(request: Request) -> Array:
    if request.combiner == "sum":
        return np.ones(bag_count(request))
    power = 1 if request.combiner == "mean" else 2
    totals = np.bincount(bag_of_key(request), weights_of(request) ** power, bag_count(request))
    divisors = np.sqrt(totals) if power == 2 else totals.astype(float)
    return np.divide(1, divisors, out=np.zeros(len(totals)), where=totals != 0)


def _shares(request: Request) -> Array:
    """Returns the share of each key's vector in its bag's output."""
    return (weights_of(request) * bag_factors(request)[bag_of_key(request)])[:, np.newaxis]


def sum_by(groups: Array, values: Array, count: int) -> Array:
    return np.stack([np.bincount(groups, column, count) for column in values.T], axis=1)


def pool(request: Request, vectors: Array) -> Array:
    return sum_by(bag_of_key(request), vectors * _shares(request), bag_count(request))


def unpool(request: Request, gradient: Array) -> Array:
    return gradient[bag_of_key(request)] * _shares(request)


def round_to(values: Array, wire: str) -> Array:
    """Returns the nearest 16-bit floats, as float32; a tie goes to the even one."""
    with np.errstate(over="ignore", invalid="ignore"):
        if wire == "float16":
            return values.astype(np.float16).astype(np.float32)
        wide = values.astype(float)
        unit = np.ldexp(1.0, np.maximum(np.frexp(wide)[1], -125) - 8)
        return (np.rint(wide / unit) * unit).astype(np.float32)


class WholeTable:
    """A table in one piece. `keys` ascend, and `matrices` are their values and their optimizer state."""

    def __init__(self, table: TableSpec, rule: Rule) -> None:
        self.table, self.rule = table, rule
        self.clear()

    def clear(self) -> None:
        self.keys = np.array(self.table.fixed_keys, np.int64)
        self.matrices = self._fresh(self.keys)

    def vectors(self, keys: Array) -> Array:
        vectors, known = self._fresh(keys)[0], np.isin(keys, self.keys)
        vectors[known] = self.matrices[0][np.searchsorted(self.keys, keys[known])]
        return vectors

    def add(self, new_keys: Array) -> None:
        pairs = zip(self.matrices, self._fresh(new_keys), strict=True)
        self.keys = np.concatenate([self.keys, new_keys])
        self.matrices = [np.concatenate(pair) for pair in pairs]
        self.keep(np.argsort(self.keys))

    def keep(self, rows: Array) -> None:
        self.keys, self.matrices = self.keys[rows], [matrix[rows] for matrix in self.matrices]

    def step(self, keys: Array, gradients: Array, rate: float) -> None:
        """Steps each row once. It takes a gradient for each key, however often that occurs."""
        rule, rows = self.rule, np.searchsorted(self.keys, keys)
        used = np.arange(len(self.keys)) if rule.name == "adam" else np.unique(rows)
        gradient = sum_by(rows, gradients, len(self.keys))[used]
        values, *state = self.matrices
        if not rule.is_proximal:
            gradient = gradient + 2 * rule.l2 * values[used]
            values[used] *= 1 - rate * rule.weight_decay
        if rule.name == "ftrl":
            before = np.sqrt(0.1 + state[0][used])
            state[0][used] += gradient**2
            after = np.sqrt(0.1 + state[0][used])
            state[1][used] += gradient - (after - before) / rate * values[used]
            shrunk = np.sign(state[1][used]) * np.maximum(np.abs(state[1][used]) - rule.l1, 0)
            values[used] = -shrunk / (after / rate + 2 * rule.l2)
        elif rule.name in ("adam", "lazy_adam"):
            state[0][used] = rule.beta_1 * state[0][used] + (1 - rule.beta_1) * gradient
            state[1][used] = rule.beta_2 * state[1][used] + (1 - rule.beta_2) * gradient**2
            values[used] -= rate * state[0][used] / (np.sqrt(state[1][used]) + rule.epsilon)
        elif rule.name == "lazy_rmsprop":
            state[0][used] = rule.beta_2 * state[0][used] + (1 - rule.beta_2) * gradient**2
            values[used] -= rate * gradient / (np.sqrt(state[0][used]) + rule.epsilon)
        elif rule.name in ("adagrad", "rowwise_adagrad"):
            squares = gradient**2
            state[0][used] += squares if rule.name == "adagrad" else squares.mean(1, keepdims=True)
            values[used] -= rate * gradient / np.sqrt(state[0][used] + rule.epsilon)
        else:
            assert rule.name == "sgd", f"the reference has no {rule.name}"
            values[used] -= rate * gradient

    def _fresh(self, keys: Array) -> list[Array]:
        table, fill = self.table, float(np.float32(self.rule.state_fill))
        start = table.seed, table.init_scale, table.normal
        values = initial_values(keys, table.width, *start).astype(float)
        return [
            values,
            *(np.full((len(keys), n), fill) for n in self.rule.state_widths(table.width)),
        ]
