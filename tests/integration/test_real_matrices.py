"""Sparse products of real matrices, against SciPy's."""

import importlib.metadata

import jax
import pytest
import scipy.io
import scipy.sparse

from jaxops import CSC, CSR
from tests.support.sparse import assert_close, jitted_products, normal

pytestmark = pytest.mark.optimize(False)


@pytest.mark.parametrize("name", ["recirc_flow", "airfoil"])
def test_real_matrices_against_scipy(name, implementation):
    """The matrices are from PyAMG's gallery (MIT). The first is not symmetric."""
    path = f"pyamg/gallery/example_data/{name}.mat"
    file = importlib.metadata.distribution("pyamg").locate_file(path)
    a = scipy.io.loadmat(file, spmatrix=False)["A"]
    a = scipy.sparse.csr_array(a / abs(a).max())
    left, right = normal(0, (a.shape[0], 5), (a.shape[1], 5))
    sampled = (left @ right.T)[a.tocoo().coords]
    expected = a @ right, a.T @ left, left.T @ a, right.T @ a.T, sampled, sampled
    found = jitted_products(CSR.from_scipy(a), left, right, implementation)
    jax.tree.map(assert_close, found, expected)
    assert_close(CSC.from_scipy(a).todense(), a.toarray())
