"""Problems for `jaxops.recurrent`, and their oracle: the cell itself under `lax.scan`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from benchmarks.common.cells import CELLS
from tests.support import oracle
from tests.support.programs import quick_jit


class CellCase(NamedTuple):
    """The leaves of x are [B, T, ...], and hold NaN in the padding."""

    step: Callable  # (weights, carry, x) -> (carry, y)
    floats: tuple  # weights, carry, reset_carry and x, which all get gradients.
    flags: dict[str, np.ndarray]  # Any of mask and resets.
    options: dict[str, Any]
    # The same step, for the oracle. Under jit, JAX's own derivative of a maximum can be wrong: it
    # looks for the maximum among values that XLA has computed again, with another rounding.
    by_index: Callable | None = None

    def run(self, implementation, weights, carry, reset_carry, x):
        def lay_out(tree):
            swap = self.options.get("time_major")
            return jax.tree.map(lambda a: a.swapaxes(0, 1), tree) if swap else tree

        last, ys = jaxops.recurrent(
            functools.partial(self.step, weights),
            carry,
            lay_out(x),
            reset_carry=reset_carry,
            implementation=implementation,
            **lay_out(self.flags),
            **self.options,
        )
        return last, lay_out(ys)

    def expected(self, weights, carry, reset_carry, x):
        """One scan over the real steps of all rows, one after another. It sees no padding."""
        real = self.real_steps()
        batch, resets = len(real), self.flags.get("resets", np.zeros_like(real))
        plan = []  # The row, the time, and which of `starts` to begin with, or -1 to go on.
        for row in range(batch):
            runs = oracle.segments(real[row], resets[row], self.options.get("reverse", False))
            for n, run in enumerate(runs):
                plan += [(row, t, -1 if k else batch if n else row) for k, t in enumerate(run)]
        rows, times, origins = np.int32(plan).T
        if reset_carry is None:
            reset_carry = jax.tree.map(lambda a: jnp.zeros_like(a[0]), carry)
        starts = jax.tree.map(lambda a, r: jnp.concatenate([a, r[None]]), carry, reset_carry)

        def step(old, here):
            origin, x = here
            old = jax.tree.map(lambda a, s: jnp.where(origin < 0, a, s[origin]), old, starts)
            new, y = (self.by_index or self.step)(weights, old, x)
            return new, (new, y)

        xs = jax.tree.map(lambda a: a[rows, times], x)
        _, (carries, ys) = lax.scan(step, reset_carry, (origins, xs))
        ends = np.flatnonzero(np.diff(rows, append=-1))
        last = jax.tree.map(lambda a, c: jnp.asarray(a).at[rows[ends]].set(c[ends]), carry, carries)

        def scatter(y):
            return jnp.zeros((*real.shape, *y.shape[1:]), y.dtype).at[rows, times].set(y)

        return last, jax.tree.map(scatter, ys)

    def real_steps(self):
        return self.flags.get("mask", np.ones(jax.tree.leaves(self.floats[3])[0].shape[:2], bool))

    def explain(self, implementation=None):
        (choice,) = jaxops.explain(functools.partial(self.run, implementation), *self.floats)
        return choice


def case_of(step, weights, carry, x, *, mask=False, resets=False, reset_carry=False, **options):
    """Adds random flags. With a mask, row 0 has a real step and row 1 has none."""
    rng, flags = np.random.default_rng(2), {}
    shape = jax.tree.leaves(x)[0].shape[:2]
    if resets:
        flags["resets"] = rng.random(shape) < 0.3
    if mask:
        flags["mask"] = rng.random(shape) < 0.7
        flags["mask"][0, 0], flags["mask"][1:2] = True, False
        x = jax.tree.map(lambda a: _with_nan(a, ~flags["mask"]), x)
    reset_carry = (
        jax.tree.map(lambda a: a[0][::-1] if a.ndim > 1 else a[0], carry) if reset_carry else None
    )
    return CellCase(step, (weights, carry, reset_carry, x), flags, options)


def named_case(name, *, steps=6, batch=5, in_features=3, hidden=7, **options):
    cell, rng = CELLS[name], np.random.default_rng(0)
    weights = cell.random_weights(rng, in_features, hidden)
    x = rng.normal(size=(batch, steps, in_features)).astype(np.float32)
    return case_of(cell.step, weights, cell.random_carry(rng, (batch,), hidden), x, **options)


EVERY_RULE = {"mask": True, "resets": True, "reset_carry": True}


def assert_matches_scan(case, implementation, tolerance=5e-5, jit=quick_jit):
    """The results and all gradients, to `tolerance` of each array's largest value, or of 1."""
    rng = np.random.default_rng(1)

    def draw(like):
        if not jnp.issubdtype(like.dtype, jnp.inexact):
            return np.zeros(like.shape, jax.float0)
        return rng.normal(size=like.shape).astype(like.dtype)

    def with_gradients(function, floats):
        results, pullback = jax.vjp(function, *floats)
        if not cotangents:
            d_last, d_ys = jax.tree.map(draw, results)
            cotangents.extend([d_last, jax.tree.map(lambda d: _with_nan(d, padding), d_ys)])
        grads = pullback(tuple(cotangents))
        return results, jax.tree.map(lambda g: None if g.dtype == jax.float0 else g, grads)

    cotangents, padding = [], ~case.real_steps()
    functions = functools.partial(case.run, implementation), case.expected
    actual, expected = (jit(functools.partial(with_gradients, f))(case.floats) for f in functions)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), wanted in pairs:
        where = jax.tree_util.keystr(path)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), where
        got, wanted = np.asarray(got).astype(complex), np.asarray(wanted).astype(complex)
        bound = tolerance * np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=bound, equal_nan=False, err_msg=where)
    assert not any(np.asarray(y)[padding].any() for y in jax.tree.leaves(actual[0][1]))


def _with_nan(array, where):
    array = np.array(array)
    if jnp.issubdtype(array.dtype, jnp.inexact):
        array[where] = np.nan
    return array
