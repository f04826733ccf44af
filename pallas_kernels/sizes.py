"""What the kernels' launch choices have in common."""

MULTIPROCESSORS = 132  # Of an H100.


def power_of_2_within(n: int) -> int:
    """The largest that is at most `n`, or else 1."""
    return 1 << (max(n, 1).bit_length() - 1)
