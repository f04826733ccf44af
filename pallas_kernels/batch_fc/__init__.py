"""A fully connected layer for each slot, for Hopper GPUs.

`docs/contributing/gpu-kernels.md` has the design.
"""

from pallas_kernels.batch_fc.op import batch_fc, plan

__all__ = ["batch_fc", "plan"]
