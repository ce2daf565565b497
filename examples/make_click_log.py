"""Writes a made-up click log for docs/tutorial.md into the working directory.

clicks.csv has 50,000 impressions with their outcomes, and new.csv has 1,000 more without.
A click is likelier for an eager user, an appealing item and a low price, so a model can learn it.
"""

import csv
import math
import random
from collections.abc import Iterator

USERS, ITEMS = 1000, 300
TAGS = ["books", "games", "garden", "kitchen", "music", "sale", "sport", "toys"]
COLUMNS = ["request_id", "user", "item", "tags", "price", "clicked"]

rng = random.Random(0)
eagerness = [rng.gauss(0, 1) for _ in range(USERS)]
appeal = [rng.gauss(0, 1) for _ in range(ITEMS)]
tags = ["|".join(rng.sample(TAGS, rng.randint(1, 3))) for _ in range(ITEMS)]


def impressions(numbers: range) -> Iterator[dict[str, object]]:
    for number in numbers:
        user, item, price = rng.randrange(USERS), rng.randrange(ITEMS), rng.uniform(1, 100)
        logit = eagerness[user] + appeal[item] - price / 40
        clicked = rng.random() < 1 / (1 + math.exp(-logit))
        row = [f"r{number}", f"u{user}", f"i{item}", tags[item], f"{price:.2f}", int(clicked)]
        yield dict(zip(COLUMNS, row, strict=True))


def write(path: str, columns: list[str], numbers: range) -> None:
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(impressions(numbers))


write("clicks.csv", COLUMNS, range(50_000))
write("new.csv", COLUMNS[:-1], range(50_000, 51_000))
