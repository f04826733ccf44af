"""`checkpoint_every`: a loop over a few steps at a time, saving only the carry between them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxops._checks import dtypes
from jaxops._ops.recurrent.padding import pad_steps

# (what all steps share, carry, inputs, live, clear) -> (carry, outputs), with time first.
Loop = Callable[..., tuple[Any, Any]]


def in_chunks(loop: Loop, chunk: int | None, batch_rank: int, reverse: bool) -> Loop:
    """`loop` in chunks of so many steps, or as it is for None."""
    if chunk is None:
        return loop

    def chunked(shared: Any, carry: Any, inputs: Any, live: Array | None, clear: Any) -> tuple:
        # The scan adds up the chunks' gradients in the type that the weights have outside it.
        wide = jax.tree.map(dtypes.widen, shared)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def run_chunk(carry: Any, sequences: tuple) -> tuple:
            return loop(jax.tree.map(_narrow, wide, shared), carry, *sequences)

        def cut(a: Array) -> Array:
            return a.reshape(a.shape[0] // chunk, chunk, *a.shape[1:])

        steps = inputs[0].shape[0]
        chunks = jax.tree.map(cut, pad_steps(chunk, inputs, live, clear, batch_rank))
        carry, outputs = lax.scan(run_chunk, list(carry), chunks, reverse=reverse)
        return carry, [lax.collapse(y, 0, 2)[:steps] for y in outputs]

    return chunked


def _narrow(wide: Array, old: Array) -> Array:
    return wide if wide is old else wide.astype(old.dtype)
