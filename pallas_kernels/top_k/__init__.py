"""Exact and stable top-k of each row, for Hopper GPUs.

The k best entries of a row lie in the k groups of neighbours that have the best maxima, if ties
between groups go to the earlier one. So a row is narrowed down in *levels*: choose k groups, split
them into smaller ones, choose k of those, and so on until a group is one entry. Every choice is
made by a sorting network, so the time does not depend on the values.
"""

from pallas_kernels.top_k.config import Config, plan
from pallas_kernels.top_k.op import top_k

__all__ = ["Config", "plan", "top_k"]
