"""Top-k on a CPU."""

import numpy as np


def plan(*, dtype: np.dtype) -> str:
    """The reason why there is no kernel."""
    return f"there is no kernel for {dtype}"
