"""A wrong argument of a dense, reducing, loss or layout operation is named in the error."""

import jax
import numpy as np
import pytest

import jaxops
from tests.support.every_op import CALLS

pytestmark = pytest.mark.version_independent

X, VOLUME, COLS = (np.ones(shape, np.float32) for shape in ((2, 6), (1, 3, 3, 3), (8, 8)))
SLOTS, W = np.ones((2, 3, 4), np.float32), np.ones((2, 4, 5), np.float32)
HUGE = jax.ShapeDtypeStruct((2**31,), np.float32)

WRONG_VALUES = [
    (r"\bx\b.*\[S, N, I\].*\(3, 4\)", lambda: jaxops.batch_fc(SLOTS[0], W)),
    (r"\bw\b.*\(2, 4, 5\).*\(1, 4, 5\)", lambda: jaxops.batch_fc(SLOTS, W[:1])),
    (r"\bb\b.*\(2, 5\).*\(5,\)", lambda: jaxops.batch_fc(SLOTS, W, W[0, 0])),
    ("slot_axis .*0, 1, got 2", lambda: jaxops.batch_fc(SLOTS, W, slot_axis=2)),
    (
        "implementation .*None, 'xla', 'pallas', 'interpret', got 'simd'",
        lambda: jaxops.batch_fc(SLOTS, W, implementation="simd"),
    ),
    (r"axis .*\(2, 6\).*got 2", lambda: jaxops.reduce_max(X, 2)),
    (r"axis .*at most once, got \(1, -1\)", lambda: jaxops.reduce_max(X, (1, -1))),
    (
        "implementation .*'xla', 'simd', 'pallas', 'interpret', got 'cuda'",
        lambda: jaxops.reduce_max(X, implementation="cuda"),
    ),
    (
        "implementation .*None, 'xla', 'pallas', 'interpret', got 'simd'",
        lambda: jaxops.reduce_sum(X, implementation="simd"),
    ),
    (
        "implementation .*None, 'xla', 'simd', got 'pallas'",
        lambda: jaxops.sequence_softmax(X[0], [0, 2], implementation="pallas"),
    ),
    ("axis", lambda: jaxops.softmax(X, 2)),
    ("where must broadcast", lambda: jaxops.softmax(X, where=[True, False])),
    ("where must broadcast", lambda: jaxops.softmax(X[0], where=X > 0)),
    ("x must have shape", lambda: jaxops.sequence_softmax(X, [0, 2])),
    ("offsets must be between", lambda: jaxops.sequence_softmax(X[0], [0, 7])),
    ("offsets must be in ascending", lambda: jaxops.sequence_softmax(X[0], [0, 4, 3])),
    ("offsets must be a vector", lambda: jaxops.sequence_softmax(X[0], [])),
    ("limit of int32", lambda: jax.eval_shape(lambda x: jaxops.sequence_softmax(x, [0]), HUGE)),
    ("limit of int32", lambda: jax.eval_shape(lambda x: jaxops.cross_entropy(x, 0), HUGE)),
    ("labels must be less", lambda: jaxops.cross_entropy(X, [0, 6])),
    ("labels must be less", lambda: jaxops.cross_entropy_with_logits(X, np.array([0, 2**32 + 1]))),
    ("labels must have shape", lambda: jaxops.cross_entropy_with_logits(X, [[0], [1]])),
    ("kernel must have shape", lambda: jaxops.linear_cross_entropy(X, X, [0, 1])),
    ("bias must have shape", lambda: jaxops.linear_cross_entropy(X, X.T, [0, 1], bias=X[0])),
    ("labels must be less than 2", lambda: jaxops.linear_cross_entropy(X, X.T, [0, 2])),
    ("labels must have shape", lambda: jaxops.linear_cross_entropy(X, X.T, [0])),
    ("items must have shape", lambda: jaxops.matmul_top_k(X, X.T, 1)),
    ("k must be at most 2", lambda: jaxops.matmul_top_k(X, X, 3)),
    ("labels must have shape", lambda: jaxops.multi_label_cross_entropy(X, X.T > 0)),
    ("labels must have", lambda: jaxops.multi_label_cross_entropy(X, jaxops.CSR.fromdense(X.T))),
    ("slope must be", lambda: jaxops.prelu(X, np.ones(4))),
    ("slope must be", lambda: jaxops.prelu(X, np.ones(0))),
    ("bias must be", lambda: jaxops.add_shared_bias(X, X)),
    ("scale must have shape", lambda: jaxops.add_shared_bias(X, X[0], scale=X[0])),
    ("b must have", lambda: jaxops.cosine_similarity(X, X[:, :1])),
    ("b must have", lambda: jaxops.cosine_similarity(X, np.ones((3, 6)))),
    ("x must have shape", lambda: jaxops.batch_transpose(X[0])),
    ("x must have shape", lambda: jaxops.vol2col(VOLUME[0], 2)),
    ("window must fit", lambda: jaxops.vol2col(VOLUME, 4)),
    ("window must be one integer, or three", lambda: jaxops.vol2col(VOLUME, (2, 2))),
    ("strides must be at least 1", lambda: jaxops.vol2col(VOLUME, 2, strides=0)),
    ("padding must be at least 0", lambda: jaxops.vol2col(VOLUME, 2, padding=-1)),
    ("cols must have shape", lambda: jaxops.col2vol(COLS, (2, 3, 3, 3), 2)),
    ("cols must have shape", lambda: jaxops.col2vol(COLS[1:], (3, 3, 3), 2)),
    ("shape must end with", lambda: jaxops.col2vol(COLS, (3, 3), 2)),
    ("shape must have the batch", lambda: jaxops.col2vol(COLS, (5, 1, 3, 3, 3), 2)),
]
WRONG_TYPES = [
    (r"\bx\b.*array.*NoneType", lambda: jaxops.relu(None)),
    (r"axis .*integer, got 1\.0", lambda: jaxops.reduce_max(X, 1.0)),
    ("x must hold real", lambda: jaxops.softmax(X * 1j)),
    ("where must be boolean", lambda: jaxops.softmax(X, where=X)),
    ("offsets must hold integers", lambda: jaxops.sequence_softmax(X[0], [0.0, 2.0])),
    ("labels must hold integers", lambda: jaxops.cross_entropy(X, X[:, 0])),
    ("labels must be boolean", lambda: jaxops.multi_label_cross_entropy(X, X)),
    ("window must be a Python integer", lambda: jaxops.vol2col(VOLUME, 2.0)),
    ("cols must hold", lambda: jaxops.col2vol(COLS > 0, VOLUME.shape, 2)),
    ("shape must be a tuple", lambda: jaxops.col2vol(COLS, 3, 2)),
]


@pytest.mark.parametrize(("message", "call"), WRONG_VALUES)
def test_wrong_value(message, call):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("message", "call"), WRONG_TYPES)
def test_wrong_type(message, call):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize("name", CALLS)
def test_a_masked_array_is_refused_in_every_position(name):
    """A conversion would read the values that the mask hides."""
    function, args = CALLS[name].function, CALLS[name].args
    for i, x in enumerate(args):
        with pytest.raises((TypeError, ValueError), match="masked array"):
            jax.eval_shape(
                lambda i=i, x=x: function(*args[:i], np.ma.array(x, mask=True), *args[i + 1 :])
            )


@pytest.mark.parametrize(
    "call",
    [
        lambda m: jaxops.embedding_lookup(X, [m, m]),
        lambda m: jaxops.embedding_lookup(X, [0, m[1]]),
        lambda m: jaxops.relu([m, m]),
        lambda m: jaxops.fill_any_like(X, m[1]),
        lambda m: jaxops.sequence_softmax(X[0], m),
        lambda m: jaxops.CSR.from_coo(None, m, [0, 0], (2, 2)),
        lambda m: jaxops.CSR.from_coo(m, [0, 0], [0, 0], (2, 2)),
        lambda m: jaxops.CSR.fromdense(m[None]),
        lambda m: jaxops.CSR(None, m, [0, 2], (1, 2)),
    ],
)
def test_so_is_one_in_a_list_or_a_sparse_matrix(call):
    with pytest.raises(TypeError, match="must not be a masked array"):
        call(np.ma.array([0, 1], mask=[0, 1]))
