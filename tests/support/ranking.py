"""A NumPy oracle for top-k, and the kinds of row that a selection could get wrong."""

import jax.numpy as jnp
import numpy as np


def bits(x):
    x = np.asarray(x)
    return x.view(f"u{x.itemsize}")


def ranking(x, axis=-1, largest=True):
    """Every index along the axis, best first."""
    if jnp.issubdtype(x.dtype, jnp.floating):  # By sign, then magnitude: IEEE 754's total order.
        top = bits(x).dtype.type(1 << (8 * x.itemsize - 1))
        x = np.where(bits(x) < top, bits(x) + top, ~bits(x))
    return np.argsort(~x if largest else x, axis, kind="stable")


def assert_top_k(found, x, k, axis=-1, largest=True):
    """The values must match bit for bit."""
    values, indices = found
    expected = ranking(x, axis, largest).take(np.arange(k), axis)
    np.testing.assert_array_equal(indices, expected.astype(np.int32), strict=True)
    assert values.dtype == x.dtype
    np.testing.assert_array_equal(bits(values), np.take_along_axis(bits(x), expected, axis))


def edge_values(dtype):
    """Zeros, denormals, infinities and NaNs of either sign; or the extremes of an integer."""
    unsigned = bits(np.zeros(0, dtype)).dtype
    top = 1 << (8 * unsigned.itemsize - 1)
    magnitudes = [0, 1, 2, top - 2, top - 1]
    if jnp.issubdtype(dtype, jnp.floating):
        infinity = int(bits(np.array(np.inf, dtype)))
        magnitudes += [infinity - 1, infinity, infinity + 1]
    return np.array(magnitudes + [top + m for m in magnitudes], unsigned).view(dtype)


def awkward_rows(width, dtype, seed=0):
    """[12, width], each row of another kind."""
    random = np.random.default_rng(seed)
    noise = np.frombuffer(random.bytes(width * np.dtype(dtype).itemsize), dtype)
    descending = noise[ranking(noise)]
    edges = edge_values(dtype)
    best, worst = edges[ranking(edges)[[0, -1]]]
    position = np.arange(width)
    nearby = np.clip(position + random.integers(-20, 20, width), 0, width - 1)
    rows = [
        noise,
        descending,
        descending[::-1],
        descending[::-1][nearby],
        descending[::-1][position % 37],
        descending[position // 50 * 50][::-1],
        random.choice(edges, width),
        random.choice(noise[:3], width),
        np.full(width, best),
        np.full(width, worst),
        np.where(random.random(width) < 0.01, noise, worst),
        np.where(position % 8 == 3, descending[position // 8], descending[-1]),
    ]
    return np.stack(rows).astype(dtype, casting="no")
