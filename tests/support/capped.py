"""Tries commands and statements in one process with a cap on its memory, and reports their cost.

`python -m tests.support.capped FILE`. FILE has a JSON list of cases, and gets their outcomes.
"""

import contextlib
import io
import json
import resource
import sys
import time
from pathlib import Path

import densedemo
from densedemo.runtime.host import machine
from tests.support import data, internals

CAP_BYTES = 3 << 30


def attempt(case):
    name, *flags = case.split()
    if name.startswith("densedemo."):
        eval(case, {"densedemo": densedemo})
    elif name.startswith("run_"):
        internals.train(flags, name)
    else:
        data.tool(name, *flags)


def outcome_of(case):
    output, started = io.StringIO(), time.process_time()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            attempt(case)
        except (densedemo.DenseDemoError, SystemExit) as error:
            print(error)
    seconds = time.process_time() - started
    return {"output": output.getvalue(), "seconds": seconds, "peak_mb": machine.peak_rss_mb()}


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    file = Path(sys.argv[1])
    file.write_text(json.dumps({case: outcome_of(case) for case in json.loads(file.read_text())}))
