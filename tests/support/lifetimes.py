"""The definitions of docs/lifetime.md in plain Python, for one table and with no workers."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tests.support.checkpoints import hash_of


@dataclass
class Entry:
    last_step: int = 0
    count: int = 0
    values: np.ndarray | None = None
    squares: np.ndarray | None = None  # Adagrad's


class PlainTable:
    def __init__(self, table, first_values):
        self.table, self.first_values = table, first_values
        self.rows, self.waiting, self.step, self.tally = {}, {}, 0, Counter()

    def begin_step(self):
        self.step += 1
        for entries in (self.rows, self.waiting):
            for key, entry in list(entries.items()):
                if self.step - entry.last_step > (self.table.expire_after or np.inf):
                    del entries[key]
                    self.tally["expired"] += entries is self.rows

    def read(self, key):
        return self.rows[key].values if key in self.rows else self.first_values(key)

    def end_step(self, gradients, rate, epsilon):
        for key, gradient in gradients.items():
            self.tally.update(seen=1, missed=key not in self.rows)
            entry = self.rows.get(key) or self.waiting.setdefault(key, Entry())
            entry.last_step, entry.count = self.step, entry.count + 1
            if key in self.waiting and entry.count >= (self.table.admit_after or 1):
                self.rows[key] = self.waiting.pop(key)
                entry.values, entry.squares = self.first_values(key), np.full(len(gradient), 0.1)
                self.tally["admitted"] += 1
            if key in self.rows:
                entry.squares = entry.squares + gradient**2
                entry.values = entry.values - rate * gradient / np.sqrt(entry.squares + epsilon)
        if self.table.cut_every and self.step % self.table.cut_every == 0:
            self.tally["evicted"] += self._cut(
                self.rows, self.table.capacity, self.table.evict == "lfu"
            )
            self._cut(self.waiting, self.table.max_waiting or self.table.capacity, False)

    def _cut(self, entries, capacity, by_count):
        def rank(key):
            return entries[key].count if by_count else entries[key].last_step, hash_of(key)

        evicted = sorted(entries, key=rank)[:-capacity] if capacity else []
        for key in evicted:
            del entries[key]
        for entry in entries.values() if evicted and by_count else ():
            entry.count //= 2
        return len(evicted)
