"""Mosaic GPU kernels for jaxops. Not public API: call them through `jaxops`."""
