"""What the fork server of `forked.py` imports. It creates no tensor, so its children start afresh."""

import gc
import importlib

from densedemo.runtime import loading

loading.load_tensorflow(verbose=False)
for name in ("ps.runner", "ps.pod_programs", "runner.loop", "embedding.sharded"):
    importlib.import_module(f"densedemo.{name}")
gc.freeze()
