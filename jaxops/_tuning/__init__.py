"""`python -m jaxops tune`: measure the GPU kernels on this card, and write its table."""
