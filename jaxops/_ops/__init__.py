"""The public operations: their checks, their plain JAX versions and their XLA paths."""
