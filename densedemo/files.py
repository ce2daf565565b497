"""Writing files so that they appear whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from densedemo.errors import DenseDemoError


@contextmanager
def staged(path: str | Path) -> Iterator[Path]:
    """Yields a temporary name beside `path`, which replaces `path` if the block succeeds."""
    temporary = _create_temporary(path)
    try:
        yield temporary
        with open(temporary, "rb") as written:
            os.fsync(written.fileno())
        temporary.replace(os.path.realpath(path))
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        temporary.unlink(missing_ok=True)


def check_writable(path: str | Path) -> None:
    """Fails now, rather than after hours of work, if `path` cannot be written."""
    _create_temporary(path).unlink()


def refuse_overwrite(output: str | Path, inputs: list[str]) -> None:
    for source in inputs:
        if os.path.exists(output) and os.path.exists(source) and os.path.samefile(output, source):
            raise DenseDemoError(f"{output} is also an input. Choose another name for the output.")


def _create_temporary(path: str | Path) -> Path:
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise DenseDemoError(f"cannot write {path}: it is a folder or a device. Name a file.")
    temporary = target.with_name(f".{target.name[:200]}.{secrets.token_hex(4)}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch(exist_ok=False)
    except OSError as error:
        raise _cannot_write(path, error) from error
    return temporary


def _cannot_write(path: str | Path, error: OSError) -> DenseDemoError:
    return DenseDemoError(
        f"cannot write {path}: {error.strerror or error}. Choose a writable folder with free space."
    )
