"""The packed layout of src/factor.h as XLA operations, which it folds if a matrix is constant."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._cell.graph import Step

PANELS = {"baseline": 8, "avx2": 16, "avx512": 32}  # `kPanel`, at each vector width.
_BLOCK_DEPTH = 256  # `kBlockDepth`.

_MOST_STEPS = 32  # Over more, the kernel's own packing costs little.
# Smaller weights stay in the cache, and larger ones would take XLA seconds to fold.
_SIZES = range(2**15, 2**23 + 1)


def pays(step: Step, steps: int) -> bool:
    """Whether to pack constant matrices. Those of 16 bits would double in size."""
    size = sum(rows * columns for rows, columns in step.matrix_shapes)
    is_wide = all(dtype == jnp.float32 for dtype in step.matrix_dtypes)
    # XLA cannot fold these. It is the default in jax 0.12.1, and after that the only way.
    become_arguments = getattr(jax.config, "jax_use_simplified_jaxpr_constants", True)
    return is_wide and not become_arguments and steps <= _MOST_STEPS and size in _SIZES


def pack(matrix: Array, panel: int) -> Array:
    """In the shape of `matrix`, with its columns padded to whole panels."""
    padded = jnp.pad(matrix, [(0, 0), (0, -matrix.shape[1] % panel)])
    blocks = jnp.split(padded, [*range(_BLOCK_DEPTH, len(padded), _BLOCK_DEPTH)])
    return jnp.concatenate(
        [
            block.reshape(len(block), -1, panel).swapaxes(0, 1).reshape(block.shape)
            for block in blocks
        ]
    )
