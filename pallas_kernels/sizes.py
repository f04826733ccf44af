"""An H100's sizes, from which the kernels choose their launch parameters."""

NUM_SMS = 132
BLOCK_SHARED_BYTES = 227 * 1024  # The most shared memory that one block can have.


def floor_power_of_2(n: int) -> int:
    """The largest power of 2 that is at most `n`, or 1 if `n` is 0."""
    return 1 << (max(n, 1).bit_length() - 1)
