"""The sizes of an H100, and what else the kernels' launch choices have in common."""

MULTIPROCESSORS = 132
BLOCK_SHARED_BYTES = 227 * 1024  # The most shared memory that one block can have.


def power_of_2_within(n: int) -> int:
    """The largest that is at most `n`, or else 1."""
    return 1 << (max(n, 1).bit_length() - 1)
