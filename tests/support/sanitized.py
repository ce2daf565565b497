"""The conformance suite on a bare core: `python -m tests.support.sanitized LIBRARY CASE...`."""

import sys

from tools.gpu_check import array_kernels, cases
from tools.gpu_check.ctypes_core import Call, Core

if __name__ == "__main__":
    subject = array_kernels.subject_of(Core(sys.argv[1], call=Call(stream=1, threads=3)), "bare")
    for name in sys.argv[2:]:
        cases.run(name, subject)
        print("passed", name, flush=True)
