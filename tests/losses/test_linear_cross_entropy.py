"""`linear_cross_entropy` in tiles, against the line that holds all the logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import P

import jaxops
from tests.support.checking import check_numerical_gradient, check_transforms
from tests.support.matrix_cases import normal, with_gradients
from tests.support.meshes import MESH_TYPES, exchanged, make_mesh, run_sharded, shapes_in
from tests.support.programs import quick_jit, small_tiles

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.optimize(False)]

# Neither 7 rows nor 11 classes fill whole tiles.
X, KERNEL, BIAS = normal(7, 3), normal(3, 11), normal(11)
LABELS = np.int32([10, 0, -1, 4, 8, 3, 7])


@pytest.fixture
def tiled():
    with small_tiles():
        yield


def fused(x, kernel, bias, smoothing, labels):
    return jaxops.linear_cross_entropy(x, kernel, labels, bias=bias, label_smoothing=smoothing)


def unfused(x, kernel, bias, smoothing, labels):
    return jaxops.cross_entropy_with_logits(x @ kernel + bias, labels, label_smoothing=smoothing)


def assert_same(found, expected, tolerance=2e-5):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.float32(x), y, rtol=tolerance, atol=tolerance)


def oracle(x, kernel, bias=0, smoothing=0):
    logs = scipy.special.log_softmax(x @ kernel + bias, -1)
    losses = -(1 - smoothing) * logs[np.arange(len(x)), LABELS] - smoothing * logs.mean(-1)
    return np.where(LABELS < 0, 0, losses)


def test_gradients_with_a_bias_and_traced_smoothing(tiled):
    floats = X, KERNEL, BIAS, np.array(0.2, np.float32)
    check_numerical_gradient(lambda *floats: fused(*floats, LABELS), oracle, *floats)


def test_transforms(tiled):
    check_transforms(lambda *args: jaxops.linear_cross_entropy(*args, LABELS), oracle, X, KERNEL)


@pytest.mark.parametrize(
    "bias",
    [
        np.where(np.arange(11) < 5, -np.inf, BIAS),  # A whole tile, and three rows' labels.
        np.where(np.arange(11) % 2, np.finfo(np.float32).min, BIAS),
        BIAS + 200 * (np.arange(11) - 5),
    ],
    ids=["ruled out", "the lowest number", "far apart"],
)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_extreme_logits(tiled, bias, smoothing):
    def run(function):
        layer = with_gradients(lambda *floats: function(*floats, smoothing, LABELS))
        return layer(normal(7), X, KERNEL, np.float32(bias))

    assert_same(run(fused), run(unfused), 2e-4)


@pytest.mark.parametrize("in_tiles", [True, False])
def test_padding_may_hold_nan_and_a_bad_label_spoils_only_its_loss(request, in_tiles):
    if in_tiles:
        request.getfixturevalue("tiled")
    kernel, bias = (KERNEL, BIAS) if in_tiles else (normal(3, 13), normal(13))
    labels = jnp.asarray(LABELS).at[1].set(13)
    spoilt = np.where(LABELS[:, None] < 0, np.nan, X)
    found = with_gradients(fused)(normal(7), spoilt, kernel, bias, 0.1, labels)
    assert np.isnan(found[0]).tolist() == [False, True] + [False] * 5
    assert all(np.isfinite(gradient).all() for gradient in found[1:])
    assert_same(found, with_gradients(unfused)(normal(7), X, kernel, bias, 0.1, labels))


def test_padding_may_have_every_class_ruled_out(tiled):
    args = X, KERNEL, np.full(11, -np.inf, np.float32), 0.1, np.full(7, -1, np.int32)
    assert not any(x.any() for x in with_gradients(fused)(normal(7), *args))


@pytest.mark.parametrize(
    ("dtypes", "result"),
    [
        (("bfloat16",) * 3, "bfloat16"),
        (("float16", "float16", "float32"), "float32"),
        (("bfloat16", "float32", "bfloat16"), "float32"),
    ],
)
def test_16_bit_types(tiled, dtypes, result):
    floats = list(map(jnp.asarray, (X, KERNEL, BIAS), dtypes))
    found = with_gradients(fused)(jnp.ones(7, result), *floats, 0.0, LABELS)[:4]
    assert [x.dtype for x in found] == [result, *dtypes]
    expected = with_gradients(unfused)(jnp.ones(7), *map(np.float32, floats), 0.0, LABELS)
    assert_same(found, expected[:4], 2e-2)


@pytest.mark.parametrize("kind", MESH_TYPES, ids=str)
@pytest.mark.parametrize("rows", [None, "a"])
def test_a_kernel_sharded_by_classes_is_not_gathered(tiled, kind, rows):
    def step(x, kernel, bias, labels, function=fused):
        def loss(*floats):
            return function(*floats, 0.1, labels).sum()

        return jax.value_and_grad(loss, (0, 1, 2))(x, kernel, bias)

    labels = np.arange(24, dtype=np.int32).reshape(8, 3) * 5 % 101 - 1
    args = normal(8, 3, 5), normal(5, 104), normal(104), labels
    specs = P(rows), P(None, "b"), P("b"), P(rows)
    found, text = run_sharded(step, make_mesh(kind, a=2, b=2), args, specs)
    assert_same(found, quick_jit(lambda *args: step(*args, unfused))(*args), 1e-4)
    assert set(exchanged(text)) == {"all-reduce"}
    assert (5, 104) not in shapes_in(text)


@pytest.mark.parametrize("rows", [P("a"), P(None, "a"), P(None, "b")], ids=str)
def test_on_an_explicit_mesh_no_loop_gathers(tiled, rows):
    def step(x, kernel, labels):
        return jax.grad(lambda *xs: jaxops.linear_cross_entropy(*xs, labels).sum(), (0, 1))(
            x, kernel
        )

    args = normal(4, 6, 5), normal(5, 104), np.arange(24, dtype=np.int32).reshape(4, 6)
    mesh = make_mesh(jax.sharding.AxisType.Explicit, a=2, b=2)
    found, text = run_sharded(step, mesh, args, (rows, P(None, "b"), rows))
    assert_same(found, quick_jit(step)(*args))
    loops, _ = text.split("\nENTRY")
    assert set(exchanged(loops)) == {"all-reduce"}


@pytest.mark.parametrize(("mapped", "dtype"), [(False, np.float16), (True, np.float32)])
def test_the_temporaries_stay_flat(mapped, dtype):
    def temporaries(rows, classes):
        def loss(x, kernel, labels):
            layer = jaxops.linear_cross_entropy
            return (jax.vmap(layer, (0, None, 0)) if mapped else layer)(x, kernel, labels).mean()

        args = (
            jax.ShapeDtypeStruct((rows, 256), np.float32),
            jax.ShapeDtypeStruct((256, classes), dtype),
        )
        step = jax.jit(jax.value_and_grad(loss, (0, 1)))
        compiled = step.lower(*args, jax.ShapeDtypeStruct((rows,), np.int32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    usual = temporaries(4096, 32_000)  # The fewest rows that need both loops.
    assert usual < 4 * 2048 * 32_000 / 5
    assert max(temporaries(40_960, 32_000), temporaries(4096, 320_000)) < 1.25 * usual
