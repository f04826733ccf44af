"""The benchmarks. Run them with `python -m` in the root of a clone.

`cpu/` has those behind our figures. `gpu_report` runs those in `gpu/`. Both use `common/`.
"""

import os
import time

IMPORTED_AT = time.monotonic()  # Before JAX, whose import counts against the report's time limit.

# Set before PyTorch is imported. With LLVM's or Intel's OpenMP, PyTorch's idle threads would
# otherwise spin for 200 ms, and slow down the contender that is timed next.
os.environ.setdefault("KMP_BLOCKTIME", "2")
