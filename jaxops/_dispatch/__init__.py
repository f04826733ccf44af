"""Choosing an implementation, and making a kernel behave like any other JAX function."""
