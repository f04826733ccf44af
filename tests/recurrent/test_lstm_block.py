"""The block form: seven outputs, three layouts and one length for all rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from tests.support import oracle
from tests.support.cases import TOLERANCES, assert_close, assert_identical
from tests.support.programs import BOTH_PASSES, quick_jit, simd_passes

pytestmark = pytest.mark.optimize(False)

STEPS, BATCH, FEATURES, HIDDEN = 5, 3, 2, 7
OPTIONS = {"forget_bias": 1.0, "cell_clip": 0.8}


def arrays(steps=STEPS, dtype=np.float32):
    """x [T, B, I], c0, y0, w, b and the peepholes."""
    rng = np.random.default_rng(0)
    state = BATCH, HIDDEN
    shapes = (steps, BATCH, FEATURES), state, state, (FEATURES + HIDDEN, 4 * HIDDEN), (4 * HIDDEN,)
    *values, peephole = (rng.normal(0, 0.6, s).astype(dtype) for s in (*shapes, (3, HIDDEN)))
    return *values, tuple(peephole)


def test_the_cell_matches_the_oracle():
    x, *rest, peephole = arrays(steps=1)
    block = jaxops.lstm_block_cell(x[0], *rest, peephole=peephole, **OPTIONS)
    assert block._fields == ("i", "c", "f", "o", "z", "h", "y")
    assert_close(block, list(oracle.block_time_loop(x, *rest, peephole=peephole, **OPTIONS)[:, 0]))


def test_the_gates_are_i_z_f_o():
    one = np.ones((1, 1), np.float32)
    bias = np.log(np.float32([1, 2, 3, 4]))
    i, c, f, o, z, h, y = jaxops.lstm_block_cell(one, one, one, np.zeros((2, 4), np.float32), bias)
    expected = [1 / 2, 3 / 5, 3 / 4, 4 / 5, 1.05, np.tanh(1.05), 0.8 * np.tanh(1.05)]
    np.testing.assert_allclose(np.ravel([i, z, f, o, c, h, y]), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("names", "axes"), [(("TNS", 0), (0, 1, 2)), (("NST", 1), (1, 2, 0)), (("NTS", 2), (1, 0, 2))]
)
@pytest.mark.version_independent
def test_each_data_format(names, axes, implementation):
    x, *rest, _ = arrays()
    expected = [output.transpose(axes) for output in oracle.block_time_loop(x, *rest)]
    for name in names:
        block = jaxops.lstm_block_time_loop(
            x.transpose(axes), *rest, data_format=name, implementation=implementation
        )
        assert_close(block, expected)


@pytest.mark.version_independent(except_for="simd")
def test_all_seven_outputs_are_differentiable_up_to_a_traced_length(implementation):
    cotangents = np.random.default_rng(1).normal(size=(7, STEPS, BATCH, HIDDEN))

    @quick_jit
    def run(args, length):
        def loop(*args):
            options = {"max_seq_length": length, "implementation": implementation, **OPTIONS}
            return jnp.stack(jaxops.lstm_block_time_loop(*args[:5], peephole=args[5], **options))

        outputs, pullback = jax.vjp(loop, *args)
        return outputs, pullback(cotangents.astype(np.float32))

    def expected(args, length):
        return oracle.block_time_loop(*args[:5], peephole=args[5], max_seq_length=length, **OPTIONS)

    for given, length in (3, 3), (0, 0), (STEPS, STEPS), (-1, 0), (99, STEPS):
        args = arrays()
        args[0][length:] = np.nan
        outputs, grads = jax.device_get(run(args, given))
        assert_close(outputs, expected(args, length))
        assert not outputs[:, length:].any()
        assert not grads[0][length:].any()

        leaves, tree = jax.tree.flatten(jax.tree.map(oracle.float64, args))
        for index, grad in enumerate(jax.tree.leaves(grads)):
            direction = np.random.default_rng(index).normal(size=grad.shape)
            above, below = (
                tree.unflatten(
                    a + step * direction if i == index else a for i, a in enumerate(leaves)
                )
                for step in (1e-6, -1e-6)
            )
            slope = np.vdot(expected(above, length) - expected(below, length), cotangents) / 2e-6
            np.testing.assert_allclose(np.vdot(grad, direction), slope, rtol=1e-4)


@pytest.mark.version_independent
def test_c_stays_float32_in_bfloat16(implementation):
    x, *rest, _ = arrays(dtype=jnp.bfloat16)
    loop = jaxops.lstm_block_time_loop(x, *rest, implementation=implementation)
    assert_close(loop, list(oracle.block_time_loop(x, *rest)), TOLERANCES["bfloat16"])
    for block in loop, jax.eval_shape(jaxops.lstm_block_cell, x[0], *rest):
        assert [a.dtype.name for a in block] == ["bfloat16", "float32", *["bfloat16"] * 5]


def test_no_steps(implementation):
    *args, _ = arrays(steps=0)
    block = jaxops.lstm_block_time_loop(*args, max_seq_length=0, implementation=implementation)
    assert_identical(block, [np.zeros((0, BATCH, HIDDEN), np.float32)] * 7)


def test_checkify_reports_a_length_past_the_end(cpu):
    *args, _ = arrays()
    loop = checkify.checkify(lambda n: jaxops.lstm_block_time_loop(*args, max_seq_length=n))
    assert "max_seq_length must be between 0 and 5" in jax.jit(loop)(6)[0].get()


@pytest.mark.optimize(True)
def test_using_only_y_costs_only_the_kernel(simd):
    *args, _ = arrays()

    def loss(*args):
        return jaxops.lstm_block_time_loop(*args).y.sum()

    text = jax.jit(jax.grad(loss, range(5))).lower(*args).compile().as_text()
    assert simd_passes(text) == BOTH_PASSES
    assert " dot(" not in text
    assert " tanh(" not in text
