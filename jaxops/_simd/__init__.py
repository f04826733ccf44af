"""CPU kernels: a Python file for each, and their C++ under `src/`."""
