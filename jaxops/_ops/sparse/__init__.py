"""Sparse matrices, and the products that the table operations share with them."""
