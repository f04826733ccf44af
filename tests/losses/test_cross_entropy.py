"""The three cross entropies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from jax.experimental import checkify

import jaxops
from tests.support import matrix_oracles
from tests.support.checking import check_transforms
from tests.support.matrix_cases import assert_close, normal, with_gradients
from tests.support.meshes import make_mesh
from tests.support.outside import onnx_cases
from tests.support.programs import quick_jit

pytestmark = pytest.mark.usefixtures("cpu")

with_logits = with_gradients(jaxops.cross_entropy_with_logits)
smoothed = functools.partial(jaxops.cross_entropy_with_logits, label_smoothing=0.1)
multi_label = with_gradients(jaxops.multi_label_cross_entropy)


@pytest.mark.version_independent
def test_onnx_softmax_cross_entropy_loss():
    program = quick_jit(jaxops.cross_entropy_with_logits)
    for case in onnx_cases("SoftmaxCrossEntropyLoss"):
        logits, labels, *weights = case.inputs
        real = labels != case.attributes.get("ignore_index")
        labels = np.where(real, labels, -1)
        weight = weights[0][labels] if weights else np.ones(labels.shape)
        losses = np.asarray(program(np.moveaxis(logits, 1, -1), labels)) * weight
        reduced = {
            b"none": losses,
            b"sum": losses.sum(),
            b"mean": losses.sum() / weight[real].sum(),
        }
        result = reduced[case.attributes.get("reduction", b"mean")]
        assert_close(result, case.outputs[0], err_msg=case.name)


@pytest.mark.parametrize("classes", [0, 3, 19])
@pytest.mark.parametrize(
    "function", [jaxops.cross_entropy, jaxops.cross_entropy_with_logits, smoothed]
)
@pytest.mark.version_independent
def test_padding_gives_zero_and_past_the_end_nan_and_neither_a_gradient(function, classes):
    labels = np.int32([-1, -(2**31), -2, classes, 2**31 - 1])
    scores = np.float32([np.nan, np.inf, -np.inf, 0.5, 0]).repeat(classes).reshape(5, classes)
    losses, grad = with_gradients(function)(np.float32([np.nan, 1, 2, 3, np.nan]), scores, labels)
    np.testing.assert_array_equal(losses, [0, 0, 0, np.nan, np.nan])
    np.testing.assert_array_equal(grad, np.zeros_like(scores))


@pytest.mark.parametrize("function", [jaxops.cross_entropy, jaxops.cross_entropy_with_logits])
def test_checkify_reports_a_label_past_the_end(function):
    checked, scores = quick_jit(checkify.checkify(function)), np.ones((2, 3), np.float32)
    assert checked(scores, np.int32([2, -1]))[0].get() is None
    assert "labels must be less than 3" in checked(scores, np.int32([3, 0]))[0].get()


@pytest.mark.optimize(False)
@pytest.mark.parametrize("function", [jaxops.cross_entropy, smoothed])
def test_padding_passes_jax_s_own_checks(function):
    def loss(scores):
        return function(scores, jnp.array([2, -1])).sum()

    scores = np.full((2, 3), 0.25, np.float32)
    error, expected = quick_jit(checkify.checkify(loss, checkify.all_checks))(scores)
    assert error.get() is None
    with jax.debug_nans(True), jax.disable_jit():
        assert_close(jax.value_and_grad(loss)(scores)[0], expected)


def test_a_zero_probability_matters_only_at_the_label():
    probs = np.float32([[0, 1], [0, 1]])
    losses, grad = with_gradients(jaxops.cross_entropy)(np.float32([2, 2]), probs, np.int32([0, 1]))
    np.testing.assert_array_equal(losses, [np.inf, 0])
    np.testing.assert_array_equal(grad, [[-np.inf, 0], [0, -2]])


@pytest.mark.parametrize("classes", [4, 3000])
@pytest.mark.version_independent
def test_extreme_logits(classes):
    logits = normal(5, classes) + np.float32([[0], [1e6], [-3e38], [0], [0]])
    logits[0, 2:], logits[3, 1], logits[4, 2] = -np.inf, -np.inf, np.nan
    labels, cotangent = np.ones(5, np.int32), normal(5)
    losses, grad = with_logits(cotangent, logits, labels)
    with np.errstate(divide="ignore"):
        assert_close(losses, matrix_oracles.cross_entropy_with_logits(np.float64(logits), labels))
    slope = matrix_oracles.softmax(np.float64(logits)) - (np.arange(classes) == 1)
    assert_close(grad, cotangent[:, None] * slope)


def test_bfloat16_is_added_up_in_float32():
    ones, halves = np.ones(1, jnp.bfloat16), np.full((1, 4096), 0.5, jnp.bfloat16)
    loss, grad = with_logits(ones, halves, np.int32([0]))
    assert loss[0] == jnp.bfloat16(np.log(4096))
    np.testing.assert_array_equal(np.float32(grad)[0, 1:], 2**-12)
    assert multi_label(ones, halves, halves > 0)[0][0] == jnp.bfloat16(4096 * np.log(2))


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_logits_are_not_copied(dtype, smoothing):
    logits, labels = jax.ShapeDtypeStruct((256, 5003), dtype), np.zeros(256, np.int32)
    size = logits.size * logits.dtype.itemsize

    def loss(logits, labels):
        return jaxops.cross_entropy_with_logits(logits, labels, label_smoothing=smoothing).mean()

    for function in loss, jax.value_and_grad(loss):
        program = jax.jit(function).lower(logits, labels).compile()
        assert program.memory_analysis().temp_size_in_bytes < size / 20
    saved = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(loss, x, labels)[1], logits))
    assert sum(x.size * x.dtype.itemsize for x in saved) < 1.05 * size


@pytest.mark.parametrize(
    ("batch", "dtype"), [((24, 32), jnp.float32), ((768,), jnp.float32), ((24, 32), jnp.bfloat16)]
)
def test_an_output_layer_takes_no_more_memory_than_with_optax(batch, dtype):
    h, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((*batch, 256), (256, 16_000)))

    def temporaries(loss):
        step = jax.value_and_grad(lambda h, w, y: loss(h @ w, y).mean(), (0, 1))
        program = jax.jit(step).lower(h, w, np.zeros(batch, np.int32)).compile()
        return program.memory_analysis().temp_size_in_bytes

    limit = 1.01 * temporaries(optax.softmax_cross_entropy_with_integer_labels)
    assert temporaries(jaxops.cross_entropy_with_logits) < limit
    assert temporaries(smoothed) < limit


@pytest.mark.parametrize("classes", [5, 3000])
def test_smoothing_is_optax_s_over_the_classes_that_are_not_ruled_out(classes):
    logits = normal(4, classes) + np.float32([[0], [1e4], [0], [0]])
    logits[0, 2:], logits[2, 3], logits[3, 2:] = -np.inf, -np.inf, np.finfo(np.float32).min
    labels, cotangent = np.int32([1, 4, 0, 1]), normal(4)

    def ours(logits, share):
        return jaxops.cross_entropy_with_logits(logits, labels, label_smoothing=share)

    def theirs(logits, share):
        where = logits > -np.inf
        targets = optax.smooth_labels(jax.nn.one_hot(labels, classes), share, where=where)
        return optax.softmax_cross_entropy(jnp.where(where, logits, 0), targets, where=where)

    programs = with_gradients(ours), with_gradients(theirs)
    for share in np.float32([0, 0.1, 1]):
        found, expected = (program(cotangent, logits, share) for program in programs)
        assert_close(found[0], expected[0], equal_nan=False)
        assert_close(found[1], expected[1], equal_nan=False)


def test_transforms_of_a_traced_smoothing():
    labels, mask = np.int32([2, -1, 0]), np.where(np.arange(18) == 5, -np.inf, 0).astype("f4")

    def loss(module, logits, share):
        return module.cross_entropy_with_logits(logits + mask[None], labels, label_smoothing=share)

    functions = (functools.partial(loss, module) for module in (jaxops, matrix_oracles))
    check_transforms(*functions, normal(3, 18), np.float32(0.3))


@pytest.mark.version_independent
def test_smoothing_at_the_edges():
    def loss(logits, share):
        return jaxops.cross_entropy_with_logits(logits, [0, -1], label_smoothing=share)

    program, ones = with_gradients(loss), np.ones(2, np.float32)
    logits = np.float32([[-np.inf, 0, 0], [np.nan, 0, 0]])
    for share in np.float32([0, 0.5, 1]):
        losses, _, slope = program(ones, logits, share)
        assert (losses.tolist(), slope) == ([np.inf, 0], 0)
    for share in np.float32([-0.1, 1.1, np.nan]):
        np.testing.assert_array_equal(program(ones, normal(2, 3), share)[0], [np.nan, 0])
        for known in share, float(share), jnp.asarray(share):
            with pytest.raises(ValueError, match="label_smoothing must be between 0 and 1"):
                loss(logits, known)
    with pytest.raises(ValueError, match="label_smoothing must have shape"):
        loss(logits, ones)
    with pytest.raises(TypeError, match="label_smoothing must be an array"):
        loss(logits, None)


def test_smoothing_does_not_drift_over_a_million_classes():
    logits = np.full(10**6, -0.1, np.float32)
    logits[0] = 30
    loss = jaxops.cross_entropy_with_logits(logits, 0, label_smoothing=1)
    assert_close(loss, 30.1, rtol=2e-6)


def test_smoothing_with_sharded_classes():
    logits, labels, cotangent = normal(4, 20), np.int32([3, 19, -1, 0]), normal(4)
    program = with_gradients(smoothed)
    expected = program(cotangent, logits, labels)
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Auto, a=2)):
        found = program(cotangent, jax.device_put(logits, jax.P(None, "a")), labels)
    jax.tree.map(assert_close, found, expected)


@pytest.mark.version_independent
def test_multi_label_is_exact_at_and_near_certainty():
    probs, labels = np.float32([[1, 0], [1, 1e-12], [0, 1]]), np.array([[True, False]] * 3)
    losses, grad = multi_label(np.ones(3, np.float32), probs, labels)
    assert_close(losses, [0, 1e-12, np.inf], atol=0)
    np.testing.assert_array_equal(grad, [[-1, 1], [-1, 1], [-np.inf, np.inf]])
    small = np.geomspace(1e-10, 0.9, 200, dtype=np.float32)[:, None]
    losses = jax.jit(jaxops.multi_label_cross_entropy)(small, small < 0)
    assert_close(losses, -np.log1p(-np.float64(small[:, 0])), rtol=3e-7, atol=0)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.version_independent
def test_sparse_labels_mean_what_their_dense_form_does(transposed):
    # A repeated column whose values cancel, an empty row, a stored zero and spare capacity.
    labels = jaxops.CSR(np.float32([1, 5, -1, 0, 7]), [2, 0, 2, 1, 3], [0, 3, 3, 4], (3, 4))
    dense = np.array([[1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]], bool)
    labels, dense = (labels.T, dense.T) if transposed else (labels, dense)
    probs, cotangent = 0.5 + 0.4 * np.tanh(normal(*dense.shape)), normal(len(dense))
    losses, grad, _ = multi_label(cotangent, probs, labels)
    assert_close(losses, matrix_oracles.multi_label_cross_entropy(probs, dense))
    assert_close(grad, cotangent[:, None] / (1 - probs - dense))


def test_a_stored_zero_is_no_label():
    labels = scipy.sparse.csr_array([[1, 1]])
    labels[0, 1] = 0
    loss = jaxops.multi_label_cross_entropy([[0.9, 0.1]], jaxops.CSR.from_scipy(labels))
    assert labels.nnz == 2
    np.testing.assert_allclose(loss, [-2 * np.log(0.9)], rtol=1e-6)


def test_a_sparse_label_of_nan_spoils_its_own_row():
    labels = jaxops.CSR.fromdense([[1, np.nan], [1, 0]])
    losses = jaxops.multi_label_cross_entropy([[0.9, 0.1]] * 2, labels)
    np.testing.assert_allclose(losses, [np.nan, -2 * np.log(0.9)], rtol=1e-6)


def test_labels_need_not_be_sharded_like_the_scores():
    explicit = (jax.sharding.AxisType.Explicit,)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("a",), axis_types=explicit)
    probs, flags = np.full((4, 20), 0.25, np.float32), np.eye(4, 20, dtype=bool)

    def total(x):
        multi = [jaxops.multi_label_cross_entropy(x, y) for y in (flags, sparse)]
        return (jaxops.cross_entropy_with_logits(x, np.arange(4)) + sum(multi)).sum()

    sparse = jax.device_get(jaxops.CSR.fromdense(flags))
    program = quick_jit(jax.grad(total))
    expected = program(probs)
    with jax.set_mesh(mesh):
        assert_close(program(jax.device_put(probs, jax.P("a"))), expected)


def test_labels_are_not_optional():
    with pytest.raises(TypeError, match="labels must be an array"):
        jaxops.multi_label_cross_entropy(np.ones(2), None)
