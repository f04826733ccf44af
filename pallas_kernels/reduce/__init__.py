"""Sums, maxima and minima of rows and of columns, in one read and with no atomics."""

from pallas_kernels.reduce.op import plan, reduce

__all__ = ["plan", "reduce"]
