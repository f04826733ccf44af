"""Sums too long for a thread's running total, and XLA's scatter-add as a GPU gets it."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from pallas_kernels import sums
from tests.gpu import h100


def test_a_million_terms_do_not_drift():
    total = sums.sum_in_parts(10**6 + 3, 1, lambda _, x: x + 0.1, jnp.float32(0), jnp.add)
    np.testing.assert_allclose(total, 100_000.3, rtol=1e-4)


def test_each_term_is_in_one_part(kernel, monkeypatch):
    monkeypatch.setattr(sums, "_LONGEST", 16)
    monkeypatch.setattr(sums, "_PART", 16)
    a, b = np.random.default_rng(0).integers(-7, 8, (2, 1, 2564)).astype(np.float32)
    found = jaxops.sampled_matmul(a, b.T, jaxops.CSR.fromdense(np.eye(1)), implementation=kernel)
    assert found.data == np.vdot(a, b)
    x = np.random.default_rng(0).integers(-7, 8, (1, 12_004)).astype(np.float32)
    assert jaxops.reduce_sum(x, 1, implementation=kernel) == x.sum()


def _long_sums():
    def run(a, ids, x, table):
        pattern = jaxops.CSR(None, ids[:2] % 2, jnp.arange(3), (2, 2))
        return (
            jaxops.sampled_matmul(a, a.T, pattern, implementation="pallas").data,
            jaxops.reduce_sum(x, 1, implementation="pallas"),
            jaxops.embedding_scatter_add(table, ids, table, implementation="xla"),
        )

    shapes = ((2, 10**7), "f4"), ((2**14,), "i4"), ((1024, 2**22), "f4"), ((2**14, 64), "f4")
    return run, [jax.ShapeDtypeStruct(*shape) for shape in shapes], [jax.P()] * 4


def test_nothing_spills_or_waits_for_the_host():
    report = h100.compile_in_child(_long_sums)
    assert [kernel.spill_bytes for kernel in report.kernels] == [0, 0]
    assert report.count("while") == report.count("conditional") == 0
