"""Reads the TOML files that users write."""

import re
import tomllib

from densedemo.errors import DenseDemoError
from densedemo.files import locate
from densedemo.object_stores.paths import reaching

_LARGEST_FILE = 1 << 20  # bytes
# tomllib's memory grows with the square of a dotted key's parts, and ours have three at most.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")


def read_toml(path: str, kind: str) -> dict[str, object]:
    """Returns the content of a file or an object. `kind` says what it should be, as in "a job's file"."""
    try:
        with reaching(path), locate(path).open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise DenseDemoError(
                f"{path} is larger than the limit of {_LARGEST_FILE:,} bytes for {kind}. Name the "
                "TOML file, and not the log."
            )
        text = data.decode("utf-8-sig")
        if _DEEP_KEY.search(text):
            raise ValueError("a key is nested too deeply")
        return tomllib.loads(re.sub(r"\r\n?", "\n", text))
    except OSError as error:
        raise DenseDemoError(f"cannot read {path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DenseDemoError(
            f"{path} is not valid TOML, as {kind} must be: line {line} is not UTF-8."
        ) from error
    except (ValueError, RecursionError) as error:
        raise DenseDemoError(f"{path} is not valid TOML, as {kind} must be: {error}.") from error
