"""Sums, maxima and minima, of an array or of a caller's function."""
