"""`top_k` and `classification_error`: values, rules and transforms."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding

import jaxops
from tests.support.checking import check_numerical_gradient, check_transforms
from tests.support.outside import onnx_cases
from tests.support.programs import compilations
from tests.support.ranking import assert_top_k, awkward_rows, bits, ranking

pytestmark = pytest.mark.optimize(False)

X = np.random.default_rng(0).normal(size=(4, 70)).astype(np.float32)
MESH_TYPES = [AxisType.Auto, AxisType.Explicit]


@pytest.fixture
def top_k(implementation):
    return functools.partial(jaxops.top_k, implementation=implementation)


def kernel_inputs(text):
    """The shape that each call of the kernel reads, in a compiled program."""
    return re.findall(r'"jaxops_top_k\w+", operand_layout_constraints=\{\w+\[([\d,]+)\]', text)


def errors(scores, labels, k):
    is_nan = np.isnan(np.take_along_axis(scores.astype(np.float32), labels[..., None], -1)[..., 0])
    return ((ranking(scores)[..., :k] != labels[..., None]).all(-1) | is_nan).astype(np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.float64, jnp.bfloat16])
def test_the_oracle_is_lax_top_k(dtype):
    x = awkward_rows(61, dtype)
    if dtype == jnp.bfloat16:  # XLA drops the payload of these NaNs, at times before it sorts.
        nan = (bits(x) & 0x7FFF) > 0x7F80
        x = np.where(nan, bits(x) & 0x8000 | 0x7FC0, bits(x)).view(dtype)
    with jax.enable_x64():
        assert_top_k(lax.top_k(x, 50), x, 50)


@pytest.mark.optimize(True)
@pytest.mark.parametrize(
    ("dtype", "width", "k", "largest"),
    [
        (np.float32, 12007, 3, True),
        (np.float32, 30, 30, True),
        (np.float32, 30, 7, False),
        (jnp.bfloat16, 203, 5, True),
        (np.float16, 9, 9, False),
        (np.int32, 203, 5, False),
        (np.uint32, 30, 7, True),
        (np.int8, 30, 7, False),
        (np.uint8, 30, 7, True),
    ],
)
@pytest.mark.version_independent(except_for="float32")
def test_values(top_k, dtype, width, k, largest):
    x = awkward_rows(width, dtype)
    assert_top_k(top_k(x, k, largest=largest), x, k, largest=largest)


@pytest.mark.parametrize(
    ("dtype", "width", "k", "largest"),
    [
        (np.float32, 8209, 17, True),
        (np.float32, 8209, 3, False),
        (jnp.bfloat16, 8192, 5, True),
        (np.uint32, 8209, 40, True),
        (np.int32, 2**18 + 37, 3, False),  # The maxima are taken in blocks too.
        (np.float64, 8209, 5, True),
    ],
)
@pytest.mark.optimize(True)
@pytest.mark.version_independent(except_for="float32-8209-17")
def test_the_blocks_for_a_gpu(monkeypatch, as_for_a_gpu, dtype, width, k, largest):
    monkeypatch.setattr(lax, "platform_dependent", lambda x, cpu, default: default(x))
    x = awkward_rows(width, dtype)
    with jax.enable_x64(dtype == np.float64):
        traced = jax.jit(lambda x: jaxops.top_k(x, k, largest=largest, implementation="xla"))
        assert "reduce_max" in str(traced.trace(x).jaxpr)
        assert_top_k(traced(x), x, k, largest=largest)


@pytest.mark.parametrize("x", [X > 1, X.astype(jnp.float8_e4m3fn)], ids=["bool", "float8"])
def test_narrow_types(top_k, x):
    assert_top_k(top_k(x, 20), x, 20)


def test_types_promote_as_those_of_lax_top_k_do(top_k):
    weak = jax.eval_shape(lambda: top_k(jnp.full(5, 1.0), 2)[0] * jnp.ones(2, jnp.bfloat16))
    assert weak.dtype == jnp.bfloat16
    with jax.numpy_dtype_promotion("strict"):
        x = X.astype(np.float16)
        assert jax.eval_shape(lambda: top_k(x, 2))[0].dtype == np.float16
        assert jax.eval_shape(jaxops.classification_error, x[0], 1).dtype == np.float32


@pytest.mark.parametrize(("dtype", "largest"), [("f8", True), ("i8", False), ("u8", True)])
def test_64_bit_types_are_left_to_xla(dtype, largest):
    x = awkward_rows(203, dtype)
    with jax.enable_x64():
        assert_top_k(jaxops.top_k(x, 5, largest=largest), x, 5, largest=largest)
        with pytest.raises(ValueError, match="'simd' cannot run this top_k"):
            jaxops.top_k(x, 5, implementation="simd")


@pytest.mark.version_independent
def test_any_bits(top_k):
    @settings(max_examples=60)
    @given(arrays(np.uint32, (9, 101)), st.sampled_from([(2, True), (6, False), (70, True)]))
    def check(raw, options):
        x, (k, largest) = raw.view(np.float32), options
        assert_top_k(top_k(x, k, largest=largest), x, k, largest=largest)

    check()


@pytest.mark.parametrize(
    ("shape", "k", "axis"),
    [
        ((5, 7, 3), 2, 0),
        ((5, 7, 3), 4, -2),
        ((1,), 1, 0),
        ((3, 5), 0, 1),
        ((0, 99), 2, 1),
        ((0,), 0, 0),
    ],
)
@pytest.mark.version_independent
def test_any_axis_and_empty_ones(top_k, shape, k, axis):
    x = np.resize(X, shape)
    with jax.numpy_rank_promotion("raise"):
        assert_top_k(top_k(x, k, axis=axis), x, k, axis)


@pytest.mark.version_independent
def test_onnx_cases(top_k):
    for case in onnx_cases("TopK"):
        x, k = case.inputs
        axis, largest = case.attributes.get("axis", -1), bool(case.attributes.get("largest", 1))
        found = top_k(x, k.item(), axis=axis, largest=largest)
        for actual, expected in zip(found, case.outputs, strict=True):
            np.testing.assert_array_equal(actual, expected, case.name)


def test_derivatives(top_k):
    x = X[:2, :20]
    check_numerical_gradient(
        lambda x: top_k(x, 1, axis=0, largest=False)[0], lambda x: x.min(0, keepdims=True), x
    )
    check_transforms(lambda x: top_k(x, 3)[0], lambda x: -np.sort(-x)[:, :3], x)


def test_a_tie_sends_the_gradient_to_the_lower_index(top_k):
    x = np.array([2, np.inf, 2, -np.inf], jnp.bfloat16)
    assert jax.jit(jax.grad(lambda x: top_k(x, 2)[0].sum()))(x).tolist() == [1, 1, 0, 0]


def test_second_derivatives_through_a_scan(top_k):
    def loss(xs):
        return lax.map(lambda x: (top_k(x, 1)[0] ** 2).sum(), xs).sum()

    hessian = jax.jit(jax.hessian(loss))(np.float32([[1, 3], [5, 2]]))
    np.testing.assert_array_equal(np.reshape(hessian, (4, 4)), np.diag([0, 2, 2, 0]))


def test_vmap_gives_the_kernel_more_rows(simd):
    step = jax.vmap(jax.value_and_grad(lambda x: jaxops.top_k(x, 2)[0].sum()), 1)
    text = jax.jit(step).lower(np.zeros((3, 5, 70), np.float32)).compile().as_text()
    assert kernel_inputs(text) == ["5,3,70"]
    assert [choice[:2] for choice in jaxops.explain(step, X[None])] == [("top_k", "simd")]


@pytest.mark.parametrize("kind", MESH_TYPES)
def test_sharded_rows_stay_on_their_devices(top_k, implementation, kind):
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])
    x = jax.device_put(X, NamedSharding(mesh, jax.P("data")))

    def step(x):
        return top_k(x, 3), jax.grad(lambda x: top_k(x, 3)[0].sum())(x)

    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(x).compile()
        found, grad = compiled(x)
        assert_top_k(jax.jit(jax.vmap(lambda row: jaxops.top_k(row, 3)))(x), X, 3)
        assert_top_k(top_k(x, 3, axis=0), X, 3, axis=0)
    assert_top_k(found, X, 3)
    np.testing.assert_array_equal(grad, np.sort(X)[:, -3:-2] <= X)
    if implementation == "simd":
        assert set(kernel_inputs(compiled.as_text())) == {"2,70"}
        assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(
    ("spec", "manual"),
    [(jax.P(None, "model"), False), (jax.P(None, "model"), True), (jax.P("model"), True)],
)
def test_explicit_axes_may_shard_either_axis_inside_a_shard_map_too(top_k, spec, manual):
    kinds = (AxisType.Explicit,) * 2
    mesh = jax.make_mesh((1, 2), ("data", "model"), kinds, devices=jax.devices("cpu")[:2])

    def step(x):
        grad = jax.grad(lambda x: top_k(x, 3, largest=False)[0].sum())(x)
        return top_k(x > 0, 3), grad, jaxops.classification_error(x, [0, 1, 2, 3], 30)

    if manual:
        step = jax.shard_map(step, in_specs=jax.P(), out_specs=jax.P(), axis_names={"data"})
    with jax.set_mesh(mesh):
        found, grad, wrong = jax.jit(step)(jax.device_put(X, spec))
    assert_top_k(found, X > 0, 3)
    np.testing.assert_array_equal(grad, np.sort(X)[:, 2:3] >= X)
    np.testing.assert_array_equal(wrong, errors(X, np.arange(4), 30))


@pytest.mark.parametrize("shape", ["4, 70", "b, 70", "b, n + 3"])
def test_export(shape):
    def both(x, labels):
        return jaxops.top_k(x, 3), jaxops.classification_error(x, labels, 3)

    labels = ranking(X)[range(4), [0, 2, 3, 9]].astype(np.int32)
    shape = jax.export.symbolic_shape(shape)
    types = jax.ShapeDtypeStruct(shape, X.dtype), jax.ShapeDtypeStruct(shape[:1], np.int32)
    exported = jax.export.export(jax.jit(both), platforms=["cpu", "cuda", "tpu"])(*types)
    found, wrong = exported.call(X, labels)
    assert_top_k(found, X, 3)
    assert wrong.tolist() == [0, 0, 1, 1]


def test_lowering_for_another_platform_drops_the_kernel(simd):
    traced = jax.jit(lambda x: jaxops.top_k(x, 3)).trace(X)
    assert "@jaxops_top_k" in traced.lower().as_text()
    assert "@jaxops_top_k" not in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_a_second_eager_call_compiles_nothing(top_k):
    def calls():
        return top_k(X, 2), jaxops.classification_error(X, [0, 1, 2, 3])

    calls()
    with compilations() as events:
        calls()
    assert not events


@pytest.mark.optimize(True)
@pytest.mark.parametrize(
    ("dtype", "classes"), [("f4", 10), ("f4", 101), (jnp.bfloat16, 40), ("u4", 5)]
)
@pytest.mark.version_independent
def test_classification_error_ranks_as_top_k_does(dtype, classes):
    scores = np.stack([awkward_rows(classes, dtype)] * classes)
    labels = np.repeat(np.arange(classes)[:, None], scores.shape[1], 1)
    with jax.numpy_rank_promotion("raise"):
        found = jaxops.classification_error(scores, labels, 3)
    np.testing.assert_array_equal(found, errors(scores, labels, 3), strict=True)


@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_a_label_whose_score_is_nan_is_an_error(nan):
    scores = np.float32([[nan, nan, nan], [1, nan, 0], [nan, nan, nan]])
    assert jaxops.classification_error(scores, [0, 1, -1], 3).tolist() == [1, 1, 0]


@pytest.mark.parametrize(("k", "real"), [(0, 1), (1, 1), (3, 0)])
def test_padding_is_no_error_and_a_label_past_the_end_is_nan(k, real):
    found = jaxops.classification_error(np.ones((4, 3)), jnp.array([2, -1, -3, 3]), k)
    np.testing.assert_array_equal(found, [real, 0, 0, np.nan])


def test_checkify_reports_a_label_past_the_end():
    checked = checkify.checkify(jaxops.classification_error)
    assert checked(X, jnp.array([0, 69, -1, 2]))[0].get() is None
    assert "labels must be less than 70" in checked(X, jnp.array([0, 70, -1, 2]))[0].get()


def test_classification_error_of_nothing():
    assert jaxops.classification_error(X[:0], []).shape == (0,)
    assert jaxops.classification_error(X[:2, :0], [-1, -1], 0).tolist() == [0, 0]


@pytest.mark.parametrize("classes", [6, 70])
@pytest.mark.parametrize("kind", MESH_TYPES)
def test_classification_error_under_transforms(kind, classes):
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])
    scores = X[:, :classes]
    labels = ranking(scores)[range(4), [0, 2, 1, 5]].astype(np.int32)
    error = functools.partial(jaxops.classification_error, k=2)

    def ways(*args):
        on_devices = jax.shard_map(error, in_specs=jax.P("data"), out_specs=jax.P("data"))
        grad = jax.grad(lambda scores: error(scores, args[1]).sum())(args[0])
        return [error(*args), jax.vmap(error)(*args), on_devices(*args)], grad

    with jax.set_mesh(mesh):
        found, grad = jax.jit(ways)(*jax.device_put((scores, labels), jax.P("data")))
        found.append(error(jax.device_put(scores, jax.P(None, "data")), labels))
    np.testing.assert_array_equal(found, [[0, 1, 0, 1]] * 4)
    np.testing.assert_array_equal(grad, 0 * scores)


def too_wide(function, *args):
    return jax.eval_shape(lambda x: function(x, *args), jax.ShapeDtypeStruct((2**31,), X.dtype))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxops.top_k(X, 71), ValueError, "k must be at most 70 .*got 71"),
        (lambda: jaxops.top_k(X, -1), ValueError, "k must be at least 0"),
        (lambda: jaxops.top_k(X, 2.0), TypeError, "k must be a Python integer"),
        (lambda: jaxops.top_k(X, 1, axis=2), ValueError, "axis must name an axis"),
        (lambda: jaxops.top_k(1.0, 1), ValueError, "axis must name an axis"),
        (lambda: jaxops.top_k(X, 1, largest=1), TypeError, "largest must be True or False"),
        (lambda: jaxops.top_k(X * 1j, 1), TypeError, "x must hold real numbers"),
        (lambda: jaxops.top_k(X, 1, implementation="cuda"), ValueError, "implementation must"),
        (lambda: too_wide(jaxops.top_k, 1), ValueError, "at most 2147483647"),
        (lambda: too_wide(jaxops.classification_error, 0), ValueError, "at most 2147483647"),
        (lambda: jaxops.classification_error(X, [0] * 4, 71), ValueError, "k must be at most 70"),
        (lambda: jaxops.classification_error(X, [0] * 3), ValueError, "labels must have shape"),
        (lambda: jaxops.classification_error(X, [0.0] * 4), TypeError, "labels must hold integers"),
        (lambda: jaxops.classification_error(X[0], 2**32 + 1), ValueError, "less than 70"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
