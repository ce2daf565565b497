"""Names from a log, as they are compared, hashed and given to TensorFlow."""

import re
import unicodedata

GROUP = "_group"  # in a batch's `x`: whose sample each is, for per-user metrics


def folded(name: str) -> str:
    """A column's name, whatever its letter case and its kind of accents and spaces."""
    return " ".join(unicodedata.normalize("NFC", name).lower().split())


def key_prefix(table: str) -> str:
    """What goes before a value of that table when it is hashed."""
    return f"{folded(table)}:"


def identifier(name: str) -> str:
    """For Keras's layers and TensorFlow's ops. Different names give different results."""
    plain = re.sub(r"[^A-Za-z0-9_]", lambda match: f"_{ord(match[0]):x}_", name)
    return plain if plain[:1].isalpha() else f"column_{plain}"
