"""One call of each matrix function, and what the tests of their values share."""

import functools
from typing import NamedTuple

import jax
import numpy as np

import jaxops
from tests.support import matrix_oracles
from tests.support.programs import quick_jit

assert_close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=1e-6)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def with_gradients(function):
    """A program from (cotangent, *args) to the result and the gradients of the float arguments."""

    def run(cotangent, *args):
        y, pullback = jax.vjp(function, *args)
        return y, *(g for g in pullback(cotangent) if getattr(g, "dtype", None) != jax.float0)

    return quick_jit(run)


class MatrixCase(NamedTuple):
    """`op(*floats, **arrays, **options)`. The first `batched` arguments share a batch axis of 4."""

    op: str
    floats: tuple
    arrays: dict = {}  # noqa: RUF012
    options: dict = {}  # noqa: RUF012
    batched: int = 1

    @property
    def args(self):
        return *self.floats, *self.arrays.values()

    def call(self, *args, module=jaxops):
        """Arguments that are not given are the case's own."""
        floats, arrays = args[: len(self.floats)], args[len(self.floats) :]
        arrays = self.arrays | dict(zip(self.arrays, arrays, strict=False))
        return getattr(module, self.op)(*floats, **arrays, **self.options)

    def oracle(self, *args):
        return self.call(*args, module=matrix_oracles)


def _probs(*shape):
    return 0.5 + 0.4 * np.tanh(normal(*shape))


_LABELS = {"labels": np.int32([[2, 0], [-1, 1], [2, 2], [0, 1]])}
_SWEEP = {"window": (1, 2, 3), "strides": (1, 1, 2), "padding": (0, 0, 1)}

CASES = [
    MatrixCase("softmax", (normal(4, 3, 2),), {"where": normal(4, 3, 1) > -0.5}, {"axis": 1}, 2),
    MatrixCase("sequence_softmax", (normal(20),), {"offsets": np.int32([1, 3, 3, 4, 17, 19])}),
    MatrixCase("cross_entropy", (_probs(4, 2, 3),), _LABELS, batched=2),
    MatrixCase("cross_entropy_with_logits", (normal(4, 2, 17),), _LABELS, batched=2),
    MatrixCase(
        "cross_entropy_with_logits", (normal(4, 2, 3),), _LABELS, {"label_smoothing": 0.25}, 2
    ),
    MatrixCase(
        "multi_label_cross_entropy", (_probs(4, 3),), {"labels": normal(4, 3, seed=1) > 0}, {}, 2
    ),
    MatrixCase("prelu", (normal(4, 6), normal(2))),
    MatrixCase("add_shared_bias", (normal(4, 6), normal(3)), options={"scale": 0.5}),
    MatrixCase("cosine_similarity", (normal(4, 3), normal(1, 3)), options={"scale": 2.0}),
    MatrixCase("cosine_similarity", (normal(4, 1, 3), normal(2, 3))),
    MatrixCase("batch_transpose", (normal(4, 2, 3),)),
    MatrixCase("vol2col", (normal(4, 2, 1, 3, 4),), options=_SWEEP),
    MatrixCase("col2vol", (normal(4, 12, 4),), options={"shape": (2, 1, 3, 4), **_SWEEP}),
]
