"""The sparse products for Hopper GPUs: a weighted gather-and-sum of rows, and a sampled product."""

from pallas_kernels.sparse.op import plan, sparse

__all__ = ["plan", "sparse"]
