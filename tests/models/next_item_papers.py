"""SASRec and HSTU in float64 NumPy, a user at a time, from the formulas in docs/next-item.md."""

import numpy as np

from densedemo.hashing import GOLDEN, mix

HEADS, NEGATIVES, RATE, TEMPERATURE = 2, 5, 0.2, 0.05


def layer_norm(x):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)


def silu(x):
    return x / (1 + np.exp(-x))


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def random_bits(seed, *indices, inverted=False):
    """The numbers of a layer's first draw, for the places along each axis."""
    bits = mix(np.array([seed << 32], np.uint64))
    bits = ~bits if inverted else bits
    for places in indices:
        bits = mix(
            bits[..., None] + (np.array(places, np.uint64) + np.uint64(1)) * np.uint64(GOLDEN)
        )
    return bits[0]


def uniform(bits, count):
    """Numbers in [0, 1), `count` for each of the bits."""
    hashes = bits.astype(np.uint32)[:, None] + np.arange(count, dtype=np.uint32) * 0x9E3779B9
    hashes = (hashes ^ hashes >> 16) * np.uint32(0x85EBCA6B)
    return (hashes ^ hashes >> 13) * np.uint32(0xC2B2AE35) / 2**32


def dropout(x, bits):
    return x * (uniform(bits, x.shape[1]) >= RATE) / (1 - RATE)


def time_bucket(elapsed):
    """Each power of two has two: 0, 1, 2, 3, 4 to 5, 6 to 7, 8 to 11 and so on."""
    digits = f"{abs(elapsed):b}"
    return abs(elapsed) if len(digits) < 2 else 2 * (len(digits) - 1) + int(digits[1])


class Papers:
    """`seeds` has those of the model's random layers in order, and `users` each one's keys and times."""

    def __init__(self, model, weights, seeds, users):
        self.block, self.seeds, self.users = getattr(self, model), seeds, users
        self.weights = {name: array.astype(np.float64) for name, array in weights.items()}

    def dense(self, name, x):
        return x @ self.weights[f"{name}_kernel"] + self.weights[f"{name}_bias"]

    def sasrec(self, name, x, times, seeds, rows):
        normal, bits = layer_norm(x), random_bits(next(seeds), rows, range(HEADS))
        queries = np.hsplit(self.dense(f"{name}/projections", normal), 3)[0]
        _, keys, values = np.hsplit(self.dense(f"{name}/projections", x), 3)
        heads = []
        for head, (q, k, v) in enumerate(
            zip(*(np.hsplit(m, HEADS) for m in (queries, keys, values)), strict=True)
        ):
            raised = np.tril(np.exp(q @ k.T / np.sqrt(q.shape[1])))
            heads.append(dropout(raised / raised.sum(1, keepdims=True), bits[:, head]) @ v)
        y = layer_norm(normal + self.dense(f"{name}/attended", np.hstack(heads)))
        hidden = dropout(
            np.maximum(self.dense(f"{name}/hidden", y), 0), random_bits(next(seeds), rows)
        )
        return y + dropout(self.dense(f"{name}/last", hidden), random_bits(next(seeds), rows))

    def hstu(self, name, x, times, seeds, rows):
        gates, *parts = np.hsplit(silu(layer_norm(x) @ self.weights[f"{name}/projections"]), 4)
        of_distance, of_time = (
            self.weights[f"{name}/{kind}_bias"] for kind in ("distance", "time")
        )
        bias = [
            [
                of_distance[abs(i - j)] + of_time[time_bucket(now - then)]
                for j, then in enumerate(times)
            ]
            for i, now in enumerate(times)
        ]
        heads = [
            np.tril(silu(q @ k.T + bias)) / len(of_distance) @ v
            for v, q, k in zip(*(np.hsplit(part, HEADS) for part in parts), strict=True)
        ]
        gated = dropout(gates * layer_norm(np.hstack(heads)), random_bits(next(seeds), rows))
        return x + self.dense(f"{name}/last", gated)

    def loss(self):
        table, losses = self.weights["item/values"], []
        for keys, times in self.users:
            seeds, rows = iter(self.seeds), len(losses) + np.arange(len(keys) - 1)
            x = (
                table[keys[:-1]] * np.sqrt(table.shape[1])
                + self.weights["positions/positions"][: len(rows)]
            )
            x = dropout(x, random_bits(next(seeds), rows))
            for name in ("block_0", "block_1"):
                x = self.block(name, x, times[:-1], seeds, rows)
            drawn = len(table) * uniform(random_bits(next(seeds), rows, inverted=True), NEGATIVES)
            for state, key, negatives in zip(x, keys[1:], drawn.astype(int), strict=True):
                candidates = [key, *negatives[negatives != key]]
                logits = unit(table[candidates]) @ unit(state) / TEMPERATURE
                losses.append(np.log(np.exp(logits).sum()) - logits[0])
        return np.mean(losses)

    def slope(self, name, direction):
        """The loss's derivative as one array of weights moves in a direction."""
        start, ends = self.weights[name], []
        for step in (-1e-6, 1e-6):
            self.weights[name] = start + step * direction
            ends.append(self.loss())
        self.weights[name] = start
        return (ends[1] - ends[0]) / 2e-6
