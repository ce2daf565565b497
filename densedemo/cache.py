"""Where things built on this machine (kernels, the Horovod wheel) are kept."""

import os
from pathlib import Path


def cache_dir(name: str) -> Path:
    """The folder `name` under `$DENSEDEMO_CACHE`, by default the user's cache; created if missing."""
    root = os.environ.get("DENSEDEMO_CACHE")
    if not root:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "densedemo")
    path = Path(root) / name
    path.mkdir(parents=True, exist_ok=True)
    return path
