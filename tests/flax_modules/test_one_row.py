"""Random programs on a batch: each is refused, or gives the same results row by row."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops._cell.trace import trace
from jaxops._flax import one_row

pytestmark = [pytest.mark.optimize(False), pytest.mark.version_independent]

SHAPE = (2, 2, 2, 2)  # Every axis could pass for another.
CONSTANT = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)


def along(axis, index):
    return (slice(None),) * axis + (index,)


# Each takes the newest value, an older one and two axes, and keeps the shape.
OPERATIONS = [
    lambda a, b, i, j: a + jnp.sin(b),
    lambda a, b, i, j: a.swapaxes(i, j),
    lambda a, b, i, j: a.swapaxes(i, j).cumsum(i).swapaxes(i, j),
    lambda a, b, i, j: a - b.max(i, keepdims=True),
    lambda a, b, i, j: a * jnp.expand_dims(b.sum(i), j),
    lambda a, b, i, j: a * jnp.expand_dims(CONSTANT.mean((i, j)[: 1 + (i != j)]), tuple({i, j})),
    lambda a, b, i, j: jnp.where(a > 0, b, lax.broadcasted_iota(a.dtype, SHAPE, i)),
    lambda a, b, i, j: jnp.moveaxis(jnp.tensordot(a, CONSTANT[0, 0], (i, 0)), -1, j),
    lambda a, b, i, j: a @ b,
    lambda a, b, i, j: jnp.flip(a.reshape(4, 2, 2), min(i, 2)).reshape(SHAPE),
    lambda a, b, i, j: a.reshape(2, 4, 2).cumsum(min(i, 2)).reshape(SHAPE),
    lambda a, b, i, j: a.reshape(2, 2, 4).sort(min(i, 2)).reshape(SHAPE),
    lambda a, b, i, j: jnp.concatenate([a, jnp.ones_like(b)], i)[along(i, slice(1, 3))],
    lambda a, b, i, j: jnp.stack([a.sum(i), b.min(i)], j),
    lambda a, b, i, j: jnp.take_along_axis(a, b.argsort(j), i),
    lambda a, b, i, j: jnp.take(a, np.array([1, 1]), i),
    lambda a, b, i, j: jnp.asarray(CONSTANT[0, 0, 0])[(a > b).astype(int)],
    lambda a, b, i, j: a.at[along(i, np.array([1]))].add(b.sum(j, keepdims=True).swapaxes(i, j)),
    lambda a, b, i, j: lax.dynamic_update_slice_in_dim(a, b.sum(i, keepdims=True), 1, i),
    lambda a, b, i, j: jnp.tile(a[along(i, slice(1))], [1 + (axis == i) for axis in range(4)]),
    lambda a, b, i, j: jnp.logaddexp(a, b.swapaxes(i, j)),
]


def program(seed, x):
    choose, values = random.Random(seed).choice, [x]
    for _ in range(3):
        axes = (choose([0, 1, 2, 2, 3, 3]) for _ in range(2))
        values.append(choose(OPERATIONS)(values[-1], choose(values), *axes))
    return values[-1]


@pytest.mark.parametrize("rank", [1, 2])
def test_what_is_accepted_is_right(rank):
    x, accepted = np.random.default_rng(1).normal(size=SHAPE).astype(np.float32), []
    for seed in range(100 * rank, 100 * rank + 60):
        flat, constants, _ = trace(functools.partial(program, seed), jax.typeof(x))
        step = functools.partial(one_row.step, constants, cell=flat, batch_shape=SHAPE[:rank])
        try:
            [rows] = jax.vmap(step)([x.reshape(-1, *SHAPE[rank:])])
        except one_row.UnsafeCellError:
            continue
        expected = jax.jit(program, static_argnums=0)(seed, x)
        np.testing.assert_allclose(np.reshape(rows, SHAPE), expected, 1e-5, 1e-5, err_msg=str(seed))
        accepted.append(seed)
    assert 5 < len(accepted) < 55
