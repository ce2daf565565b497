"""The forms of a column's name in which it is compared, hashed and given to TensorFlow."""

import re
import unicodedata

GROUP = "_group"  # the entry of a batch's `x` that has each sample's user, for per-user metrics


def folded(name: str) -> str:
    """Returns a name in the form that ignores letter case, and kinds of accents and spaces."""
    return " ".join(unicodedata.normalize("NFC", name).lower().split())


def key_prefix(table: str) -> str:
    """Returns the salt that goes before each value of this table when it is hashed."""
    return f"{folded(table)}:"


def identifier(name: str) -> str:
    """Returns a name that Keras's layers and TensorFlow's ops accept. Different names stay different."""
    plain = re.sub(r"[^A-Za-z0-9_]", lambda match: f"_{ord(match[0]):x}_", name)
    return plain if plain[:1].isalpha() else f"column_{plain}"
