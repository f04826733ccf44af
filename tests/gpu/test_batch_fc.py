"""The values and gradients of the `batch_fc` kernels. A GPU gets more and larger sizes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxops
from pallas_kernels import batching
from pallas_kernels.batch_fc import forward, matmul, tiling
from pallas_kernels.batch_fc.pipeline import FCKernelOptions, FCTiling
from tests.support import oracle
from tests.support.cases import TOLERANCES, assert_close, assert_identical

ON_GPU = jax.default_backend() == "gpu"
TF32 = TOLERANCES["float16"]  # The two have the same mantissa.

# Type, [S, N, I, O], activation, slot axis and bias.
EXACT = [
    ("bfloat16", (1, 1, 1, 1), "linear", 0, True),
    ("float16", (3, 67, 11, 19), "relu", 1, True),
    ("bfloat16", (1, 70, 256, 200), "relu", 0, False),
    ("float32", (2, 45, 70, 37), "linear", 1, False),
    ("float32", (1, 19, 130, 256), "relu", 0, True),
]
if ON_GPU:
    WIDTHS = [(8, 8), (16, 40), (32, 32), (64, 64), (96, 24), (128, 128), (8, 256), (256, 256)]
    EXACT += [
        (dtype, (5 + 20 * (n % 3), 1999, *widths), "relu" if n % 4 else "linear", n % 2, n != 3)
        for dtype in ("bfloat16", "float32")
        for n, widths in enumerate(WIDTHS)
    ]
    EXACT += [
        ("float16", (128, 2048, 64, 64), "relu", 0, True),
        ("float16", (1, 100003, 250, 72), "linear", 0, True),
        ("float32", (70001, 3, 4, 4), "relu", 1, True),
    ]


@pytest.fixture(autouse=True)
def products_need_a_fence(monkeypatch):
    """`wgmma` sees only what `commit_smem` has published, so check its emulation likewise."""
    from jax._src import source_info_util
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, race_detection_state

    detector = race_detection_state.GPURaceDetectionState
    check_read = detector.check_read

    def check_twice(self, thread, clock, key, access, source_info=None):
        check_read(self, thread, clock, key, access, source_info)
        if source_info and matmul.__file__ in source_info_util.summarize(source_info):
            published = gpu_callbacks._get_shared_memory().get_clock(thread).async_smem_clock
            published.inc(-1)  # As if by a copy, which later stores of the thread do not follow.
            check_read(self, thread, published, key, access, source_info)
            self.reads[key].pop()  # Unlike a copy, it is over at once.

    monkeypatch.setattr(detector, "check_read", check_twice)


def arrays(sizes, dtype="float32"):
    """x, w, b and the gradient of y, in sixteenths, whose products float32 adds up exactly."""
    s, n, i, o = sizes
    random = np.random.default_rng(0)
    shapes = (s, n, i), (s, i, o), (s, o), (s, n, o)
    return [(random.integers(-8, 9, shape) / 16).astype(jnp.dtype(dtype)) for shape in shapes]


def expected(x, w, b, dy, activation):
    x, w, b, dy = map(oracle.float64, (x, w, b, dy))
    function, slope = oracle.ACTIVATIONS[activation]
    y = function(x @ w if b is None else x @ w + b[:, None])
    dz = dy * slope(y)
    return y, dz @ w.swapaxes(1, 2), x.swapaxes(1, 2) @ dz, None if b is None else dz.sum(1)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def step(x, w, b, dy, implementation, activation, slot_axis=0):
    """y and the three gradients, with the slots first."""

    def layer(x, w, b):
        options = {"activation": activation, "slot_axis": slot_axis}
        y = jaxops.batch_fc(
            x.swapaxes(0, slot_axis), w, b, implementation=implementation, **options
        )
        return y.swapaxes(0, slot_axis)

    y, pullback = jax.vjp(layer, x, w, b)
    return y, *pullback(dy)


def rounded(results, dtype):
    return jax.tree.map(lambda array: array.astype(jnp.dtype(dtype)), results)


@pytest.mark.parametrize(("dtype", "sizes", "activation", "slot_axis", "bias"), EXACT, ids=str)
def test_each_size_is_exact(kernel, dtype, sizes, activation, slot_axis, bias):
    x, w, b, dy = arrays(sizes, dtype)
    args = x, w, b if bias else None, dy
    wanted = rounded(expected(*args, activation), dtype)
    for _ in range(5 if ON_GPU else 1):  # A missing fence would show now and then.
        assert_identical(step(*args, kernel, activation, slot_axis), wanted)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_blocks_share_a_slot_and_reuse_their_stages(kernel, dtype, monkeypatch):
    for name in "for_forward", "for_backward":
        monkeypatch.setattr(tiling, name, lambda *_, **__: FCTiling(32, 32, stages=2, splits=2))
    args = arrays((1, 7 * 32 - 5, 40, 48), dtype)
    assert_identical(step(*args, kernel, "relu"), rounded(expected(*args, "relu"), dtype))


if not ON_GPU:

    @pytest.mark.oldest_jax
    @pytest.mark.parametrize("name", ["commit_smem", "barrier_wait"])
    def test_a_product_that_starts_too_soon_is_a_race(races, name, monkeypatch):
        original, calls = getattr(plgpu, name), itertools.count()
        postponed = []

        def all_but_the_second(*args):  # The first is for the weights, and the second for x.
            call = functools.partial(original, *args)
            return postponed.append(call) if next(calls) == 1 else call()

        def accumulate_first(*args, accumulate=matmul.accumulate):
            sums = accumulate(*args)
            postponed.pop()()
            return sums

        monkeypatch.setattr(plgpu, name, all_but_the_second)
        monkeypatch.setattr(matmul, "accumulate", accumulate_first)
        x, w, _, _ = arrays((1, 2, 8, 8), "float32" if name == "commit_smem" else "float16")
        options = FCKernelOptions(jaxops.ACTIVATIONS["linear"], slot_axis=0, interpret=True)
        run = functools.partial(forward.run, x, w, None, options, FCTiling(32, 32, stages=1))
        if jax.__version_info__ < (0, 12):  # It only prints.
            run().block_until_ready()
            assert races()
        else:
            with pytest.raises(jax.errors.JaxRuntimeError, match="RACE DETECTED"):
                run().block_until_ready()


@pytest.mark.parametrize(("activation", "dtype"), [("sigmoid", "float16"), ("tanh", "float32")])
def test_the_smooth_activations(kernel, activation, dtype):
    args = arrays((2, 33, 24, 8), dtype)
    assert_close(step(*args, kernel, activation), expected(*args, activation), TF32)


def test_sigmoid_keeps_small_probabilities(kernel):
    x = np.float32([-np.inf, -200, -60, -12, 0, 20, np.inf]).reshape(1, -1, 1)
    y = jaxops.batch_fc(x, np.ones((1, 1, 1)), activation="sigmoid", implementation=kernel)
    np.testing.assert_allclose(y, np.float32(1 / (1 + np.exp(-oracle.float64(x)))), rtol=1e-5)


def test_nan_and_infinity_reach_only_what_they_should(kernel):
    x, w, b, dy = arrays((2, 5, 3, 5))
    w[w == 0] = 1
    x[0, 1, 2], x[0, 3, 0], dy[0, 4, 1] = np.nan, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        wanted = expected(x, w, b, dy, "tanh")
    assert np.isfinite(wanted[1][0, 3]).all()  # The padding times infinity would spoil this row.
    for got, array in zip(step(x, w, b, dy, kernel, "tanh"), wanted, strict=True):
        np.testing.assert_allclose(got, array, atol=TF32, equal_nan=True)


def test_relu_lets_the_gradient_through_a_nan_as_xla_does(kernel):
    x, w, b, dy = arrays((1, 1, 1, 1), "bfloat16")
    args = x, w, np.full_like(b, np.nan), dy
    _, *grads = step(*args, kernel, "relu")
    assert grads[2].item() == dy.item() != 0
    assert_identical(grads, list(step(*args, "xla", "relu")[1:]))


def test_float32_is_rounded_to_tf32_and_not_truncated(kernel):
    given, nearest = np.full((1, 1, 1), 1 + 3 * 2**-12, np.float32), 1 + 2**-10
    results = step(given, given, np.zeros((1, 1), np.float32), given, kernel, "linear")
    assert [array.item() for array in results] == [nearest**2] * 3 + [given.item()]


@pytest.mark.oldest_jax
def test_mixed_types_promote(kernel):
    x, w, b, dy = arrays((1, 5, 8, 8))
    results = step(rounded(x, "bfloat16"), w, rounded(b, "float16"), dy, kernel, "linear")
    types = "float32", "bfloat16", "float32", "float16"
    assert_identical(results, list(map(rounded, expected(x, w, b, dy, "linear"), types)))


@pytest.mark.parametrize("slot_axis", [0, 1])
def test_vmap_over_data_adds_rows(kernel, slot_axis):
    x, w, b, dy = arrays((2, 12, 8, 4))

    def mapped(x, w, b):
        def layer(x):
            return jaxops.batch_fc(x, w, b, slot_axis=slot_axis, implementation=kernel)

        examples = x.reshape(2, 3, 4, 8).swapaxes(0, 2 * slot_axis)
        y = jax.vmap(layer, 1, 1)(examples)
        return y.swapaxes(0, 2 * slot_axis).reshape(dy.shape)

    def train(*args):
        y, pullback = jax.vjp(mapped, *args)
        return y, *pullback(dy)

    traced = jax.jit(train).trace(x, w, b)
    assert "f32[3,2,8,4]" not in str(traced.jaxpr)  # A gradient of w for each example.
    assert_identical(jax.jit(train)(x, w, b), rounded(expected(x, w, b, dy, "linear"), "float32"))
    assert [choice[:2] for choice in jaxops.explain(train, x, w, b)] == [("batch_fc", kernel)]


def test_vmap_over_weights(kernel):
    x, w, b, dy = arrays((2, 5, 8, 4))
    ws = np.stack([w, -w])
    results = jax.vmap(lambda w: step(x, w, b, dy, kernel, "relu"))(ws)
    wanted = zip(*(expected(x, w, b, dy, "relu") for w in ws), strict=True)
    assert_identical(results, rounded(list(map(np.stack, wanted)), "float32"))


@pytest.mark.parametrize(("counts", "per_launch"), [((0,), 0), ((5,), 4), ((3, 2), 3), ((2, 5), 4)])
def test_vmap_keeps_each_launch_within_the_grid(counts, per_launch, monkeypatch):
    monkeypatch.setattr(batching, "MAX_EXAMPLES", 4)
    function = batching.with_vmap_size(lambda together, x, y: (x + y, together))
    for _ in counts:
        function = jax.vmap(function, (0, None))
    x = np.arange(np.prod(counts), dtype=np.int32).reshape(counts)
    sums, together = jax.jit(function)(x, 10)
    assert_identical([sums, together], [x + 10, np.full_like(x, per_launch)])


def test_scan_and_higher_derivatives_in_strict_modes(kernel):
    x, w, b, _ = arrays((1, 3, 4, 4))

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(implementation):
        def layer(x, b):
            return jaxops.batch_fc(x, w, b, activation="tanh", implementation=implementation)

        def loss(b):
            return (lax.scan(lambda x, _: (layer(x, b), None), x, length=2)[0] ** 2).sum()

        return jax.value_and_grad(loss)(b), jax.jvp(loss, (b,), (b,)), jax.hessian(loss)(b)

    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        assert_close(derivatives(kernel), derivatives("xla"), 2 * TF32)


@pytest.mark.parametrize(
    ("sizes", "dtype", "options", "reason"),
    [
        ((1, 2, 257, 4), "float16", {}, "up to 256 features in and out, not 257 and 4"),
        ((1, 2, 4, 257), "float32", {}, "up to 256 features in and out, not 4 and 257"),
        ((1, 2, 4, 4), "int32", {}, "float16, not int32"),
        ((1, 2, 4, 4), "float32", {"activation": jnp.sin}, "only the activations"),
        ((1, 2, 4, 4), "float32", {"precision": "highest"}, "a higher precision"),
    ],
)
def test_a_kernel_that_cannot_run_says_why(sizes, dtype, options, reason):
    with pytest.raises(ValueError, match=reason):
        jaxops.batch_fc(*arrays(sizes, dtype)[:3], implementation="interpret", **options)


@pytest.mark.parametrize("precision", ["highest", "float32", "TF32_TF32_F32_X3"])
def test_the_default_precision_binds_float32_alone(precision):
    explain = functools.partial(jaxops.explain, jaxops.batch_fc, implementation="interpret")
    with jax.default_matmul_precision(precision):
        assert explain(*arrays((1, 2, 4, 4), "bfloat16")[:3])[0].implementation == "interpret"
        with pytest.raises(ValueError, match="a higher precision"):
            explain(*arrays((1, 2, 4, 4))[:3])


def test_every_size_has_a_tiling_that_fits_and_few_slots_fill_the_card():
    widths = 1, 17, 33, 64, 65, 128, 129, 192, 193, 256
    for dtype, *features in itertools.product(("float16", "float32"), widths, widths):
        sizes = tiling.FCSizes(np.dtype(dtype), 1, 10**6, *features)
        chosen = tiling.for_forward(sizes)
        assert tiling.forward_bytes(sizes, chosen) <= tiling.SMEM_PER_SM
        assert chosen.splits * -(-sizes.out_features // chosen.columns) > 120
        for reads_y in False, True:
            chosen = tiling.for_backward(sizes, reads_y)
            assert tiling.backward_bytes(sizes, chosen, reads_y) <= tiling.SMEM_PER_SM
            assert chosen.splits * -(-sizes.in_features // chosen.columns) > 120
