"""The timing code, inputs and contenders that the CPU and GPU benchmarks share."""
