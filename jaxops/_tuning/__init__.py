"""`python -m jaxops tune`: measure the kernels on this GPU, and write its tuning table."""
