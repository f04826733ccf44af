"""Random LSTM problems, and the comparison of any implementation with the oracle."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.support import oracle

# The largest error allowed, as a fraction of the largest expected value in the same array.
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


class LSTMCase(NamedTuple):
    """The arguments of `jaxops.lstm`, as NumPy arrays. x is [B, T, I]."""

    weights: jaxops.LSTMWeights
    x: np.ndarray
    carry: tuple[np.ndarray, np.ndarray] | None
    flags: dict[str, np.ndarray]  # Any of seq_lengths, mask and resets.
    options: dict[str, Any]  # The static ones.

    def run(self, implementation):
        """`jaxops.lstm` on these arguments. Its outputs are [B, T, H] in either layout."""

        def lay_out(a):
            return a.swapaxes(0, 1) if self.options.get("time_major") and a.ndim > 1 else a

        carry, ys = jaxops.lstm(
            self.weights,
            lay_out(self.x),
            initial_carry=self.carry,
            implementation=implementation,
            **jax.tree.map(lay_out, self.flags),
            **self.options,
        )
        return carry, lay_out(ys)

    def run_vjp(self, implementation, cotangents, jit=jax.jit):
        """The results and the gradients of `(weights, x, carry)`, from one jitted program."""

        def both(weights, x, carry, flags, cotangents):
            def function(*floats):
                return LSTMCase(*floats, flags, self.options).run(implementation)

            results, pullback = jax.vjp(function, weights, x, carry)
            return results, pullback(cotangents)

        return jit(both)(*self[:4], cotangents)

    def expected_vjp(self, cotangents):
        """What the oracle says that `run_vjp` should return."""
        neutral = ("time_major", "checkpoint_every", "precision")
        options = {name: value for name, value in self.options.items() if name not in neutral}
        results, pullback = oracle.lstm_vjp(
            self.weights, self.x, initial_carry=self.carry, **self.flags, **options
        )
        return results, pullback(cotangents)

    def real_steps(self):
        """Booleans [B, T]."""
        batch, steps, _ = self.x.shape
        lengths = self.flags.get("seq_lengths", np.full(batch, steps))
        return self.flags.get("mask", True) & (np.arange(steps) < lengths[:, None])

    def random_cotangents(self, seed=1):
        """They vary, since a constant one hides mistakes, and hold NaN in the padding."""
        rng = np.random.default_rng(seed)
        (batch, steps, _), hidden = self.x.shape, len(self.weights.recurrent_kernel)
        dc, dh = rng.normal(size=(2, batch, hidden))
        dys = rng.normal(size=(batch, steps, hidden))
        dys[~self.real_steps()] = np.nan
        dtype = self.x.dtype
        return jaxops.LSTMCarry(dc.astype(cell_dtype(dtype)), dh.astype(dtype)), dys.astype(dtype)


def cell_dtype(dtype):
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def make_case(
    *,
    steps=6,
    batch=5,
    in_features=3,
    hidden=7,
    dtype=jnp.float32,
    seed=0,
    peephole=False,
    carry=False,
    lengths=False,
    mask=False,
    resets=False,
    **options,
):
    """A random problem. The padding of x holds NaN, and lengths include 0 and T if they can."""
    rng = np.random.default_rng(seed)

    def normal(*shape, scale=1.0):
        return rng.normal(size=shape, scale=scale).astype(dtype)

    # With any other gates the gradients explode, unless the weights are small.
    scale = 1.0 if options.get("gate_fn", "sigmoid") == "sigmoid" else 0.3
    weights = jaxops.LSTMWeights(
        normal(in_features, 4 * hidden, scale=scale / max(in_features, 1) ** 0.5),
        normal(hidden, 4 * hidden, scale=scale / max(hidden, 1) ** 0.5),
        normal(4 * hidden, scale=scale / 2),
        normal(3, hidden, scale=scale / 2) if peephole else None,
    )
    c, h = normal(batch, hidden).astype(cell_dtype(dtype)), normal(batch, hidden, scale=0.5)
    flags = {}
    if lengths:
        candidates = [*rng.integers(0, steps + 1, 1), steps, 0, *rng.integers(0, steps + 1, batch)]
        flags["seq_lengths"] = np.array(candidates[:batch], np.int32)
    if mask:
        flags["mask"] = rng.random((batch, steps)) < 0.7
    if resets:
        flags["resets"] = rng.random((batch, steps)) < 0.3
    x = normal(batch, steps, in_features)
    case = LSTMCase(weights, x, (c, h) if carry else None, flags, options)
    x[~case.real_steps()] = np.nan
    return case


def make_stack(sizes, *, in_features=3, seed=0, **options):
    """Random layers and carries for `stacked_lstm`. `sizes` nests H as they nest."""
    seeds, layers, carries = itertools.count(seed), [], []
    for row in sizes:
        cases = [
            make_case(in_features=in_features, hidden=h, seed=next(seeds), carry=True, **options)
            for h in row
        ]
        layers.append(tuple(case.weights for case in cases))
        carries.append(tuple(jaxops.LSTMCarry(*case.carry) for case in cases))
        in_features = sum(row)
    return tuple(layers), tuple(carries)


EVERYTHING = {
    "peephole": True,
    "carry": True,
    "lengths": True,
    "mask": True,
    "resets": True,
    "forget_bias": 0.7,
    "cell_clip": 0.9,
}

# Name -> arguments of `make_case`. Together they use every option.
OPTION_CASES = {
    "defaults": {},
    "peephole and carry": {"peephole": True, "carry": True},
    "forget bias and clip": {"forget_bias": 1.0, "cell_clip": 0.5, "carry": True},
    "lengths": {"lengths": True, "carry": True},
    "mask, time-major": {"mask": True, "carry": True, "time_major": True},
    "resets": {"resets": True, "carry": True},
    "reverse": {"reverse": True, "carry": True},
    "reverse with lengths": {"reverse": True, "lengths": True, "carry": True},
    "reverse with resets": {"reverse": True, "resets": True, "carry": True},
    "relu gates, sigmoid": {"gate_fn": "relu", "activation_fn": "sigmoid", "peephole": True},
    "tanh gates, linear": {"gate_fn": "tanh", "activation_fn": "linear", "peephole": True},
    "linear gates, relu": {"gate_fn": "linear", "activation_fn": "relu", "peephole": True},
    "whole chunks": {"checkpoint_every": 3, "carry": True},
    "a short last chunk": {"checkpoint_every": 4, "reverse": True, "carry": True},
    "everything": EVERYTHING,
    "everything, reversed in chunks": {**EVERYTHING, "reverse": True, "checkpoint_every": 4},
}


def assert_close(actual, expected, tolerance=TOLERANCES["float32"]):
    """Compare the leaves of two pytrees. NaN equals nothing."""
    paths_and_leaves = jax.tree.leaves_with_path(actual)
    for (path, got), wanted in zip(paths_and_leaves, jax.tree.leaves(expected), strict=True):
        got, wanted = oracle.float64(got), oracle.float64(wanted)
        bound = tolerance * np.abs(wanted).max(initial=0)
        where = jax.tree_util.keystr(path)
        np.testing.assert_allclose(
            got, wanted, rtol=0, atol=bound, equal_nan=False, strict=True, err_msg=where
        )


def assert_same(actual, expected, tolerance=1e-5):
    """Equal in structure, shapes and dtypes, and close in value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_identical(actual, expected):
    """Compare the leaves of two pytrees exactly, with their shapes and types."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(got), np.asarray(wanted), strict=True)


def assert_matches_oracle(case, implementation, tolerance=None, jit=jax.jit):
    """Check the values, the gradients and their types, and that the padding is exactly zero."""
    cotangents = case.random_cotangents()
    results, grads = jax.device_get(case.run_vjp(implementation, cotangents, jit))
    tolerance = tolerance or TOLERANCES[case.x.dtype.name]
    assert_close((results, grads), case.expected_vjp(cotangents), tolerance)

    (c, h), ys = results
    assert (c.dtype, h.dtype, ys.dtype) == (cell_dtype(case.x.dtype), case.x.dtype, case.x.dtype)
    padding = ~case.real_steps()
    assert not ys[padding].any()
    assert not grads[1][padding].any()
