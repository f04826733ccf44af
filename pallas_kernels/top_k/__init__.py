"""Exact and stable top-k of each row, for Hopper GPUs.

Divide a row into groups of adjacent entries. Its k best entries lie in the k groups with the best
maxima, if ties go to the earlier group. So the kernel narrows a row down in *levels*: choose k
groups, split them into smaller groups, choose k of those, and so on until a group is one entry. A
sorting network makes every choice, so the time does not depend on the values.
"""

from pallas_kernels.top_k.op import plan, top_k

__all__ = ["plan", "top_k"]
