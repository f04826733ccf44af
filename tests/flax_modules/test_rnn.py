"""`RNN` as a module: its types and parameters, and Flax's and JAX's transforms around it."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxops
import jaxops.linen
import jaxops.nnx
from tests.flax_modules.pairs import (
    BATCH,
    CARRY,
    FEATURES,
    HIDDEN,
    KEY,
    LENGTHS,
    REAL,
    RESETS,
    STEPS,
    ZEROS,
    Elman,
    X,
    chosen,
    modules,
    nnx_cell,
    random_variables,
    randomised,
    with_gradients,
)
from tests.support.cases import assert_same
from tests.support.programs import compilations

pytestmark = pytest.mark.optimize(False)


@pytest.mark.parametrize("cell", ["nnx.LSTMCell", "linen.OptimizedLSTMCell"])
def test_a_16_bit_carry_is_not_rounded_at_each_step(cell):
    """Each step adds 1 to c, which in bfloat16 would stop at 256."""
    half, one = jnp.bfloat16, jnp.ones_like
    params, theirs, ours = modules(
        cell, param_dtype=half, gate_fn=nn.sigmoid, activation_fn=nn.tanh
    )
    params = jax.tree.map(lambda p: one(p) * (20 if p.ndim == 1 else 0), params)
    x = jnp.zeros((2, 400, FEATURES), half)
    assert (theirs(params, x, return_carry=True)[0][0] == 256).all()
    assert_same(ours(params, x, return_carry=True)[0][0], jnp.full((2, HIDDEN), 400, half), 0)


@pytest.mark.version_independent
def test_a_16_bit_lstm_rounds_as_lstm_does():
    params, _, ours = modules("linen.LSTMCell", param_dtype=jnp.bfloat16)
    [[weights]], x = jaxops.convert.from_flax(params), X.astype(jnp.bfloat16)
    assert_same(ours(params, x), jaxops.lstm(weights, x)[1], 0)


@pytest.mark.version_independent
def test_a_carry_may_come_in_another_tuple_or_type():
    params, theirs, ours = modules("linen.LSTMCell", param_dtype=jnp.bfloat16)
    zeros, options = jnp.zeros((BATCH, HIDDEN)), {"return_carry": True}
    expected = theirs(params, X, initial_carry=(zeros, zeros), **options)
    for carry in None, [zeros, zeros], jaxops.LSTMCarry(zeros, zeros.astype(int)):
        assert_same(ours(params, X, initial_carry=carry, **options), expected)


def test_the_policy_idiom_keeps_its_parameters_and_results():
    class ScannedRNN(nn.Module):
        @functools.partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})
        @nn.compact
        def __call__(self, h, step):
            x, resets = step
            return nn.GRUCell(HIDDEN)(jnp.where(resets[:, None], 0, h), x)

    class Ours(nn.Module):
        @nn.compact
        def __call__(self, h, steps):
            rnn = jaxops.linen.RNN(nn.GRUCell(HIDDEN), time_major=True, return_carry=True)
            return rnn(steps[0], initial_carry=h, resets=steps[1])

    args = CARRY[0], (X.swapaxes(0, 1), RESETS.T)
    expected, variables = ScannedRNN().init_with_output(KEY, *args)
    actual, own = Ours().init_with_output(KEY, *args)
    assert_same(own, variables, 0)
    assert_same(actual, expected)
    one_step = CARRY[0], jax.tree.map(lambda a: a[:1], args[1])
    assert_same(Ours().apply(variables, *one_step), ScannedRNN().apply(variables, *one_step))


@pytest.mark.parametrize("transform", ["vmap", "scan", "jit", "shared layer"])
def test_linen_transforms_around_the_module(transform):
    stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}

    class Model(nn.Module):
        rnn: type

        @nn.compact
        def __call__(self, x):
            if transform == "shared layer":
                layer = nn.Dense(FEATURES)
                return layer(self.rnn(nn.SimpleCell(FEATURES, activation_fn=layer, **ZEROS))(x))
            rnn = self.rnn(nn.SimpleCell(FEATURES, recurrent_kernel_init=nn.initializers.normal()))
            if transform == "scan":
                return nn.scan(lambda m, x, _: (m(x), None), length=2, **stacked)(rnn, x, None)[0]
            lift = functools.partial(nn.vmap, **stacked) if transform == "vmap" else nn.jit
            return lift(lambda m, x: m(x))(rnn, x)

    theirs, ours = Model(nn.RNN), Model(jaxops.linen.RNN)
    variables = jax.jit(theirs.init)(KEY, X)
    assert_same(jax.jit(ours.init)(KEY, X), variables, 0)
    assert_same(ours.apply(variables, X), theirs.apply(variables, X))
    assert len(chosen(ours.apply, variables, X)) == 1


@pytest.mark.parametrize("transform", [nn.remat, nn.jit])
def test_a_lifted_cell_takes_the_options_while_it_is_initialised(transform):
    cell = transform(nn.SimpleCell)(HIDDEN, recurrent_kernel_init=nn.initializers.normal())
    assert_same(jaxops.linen.RNN(cell).init(KEY, X, resets=RESETS), nn.RNN(cell).init(KEY, X), 0)


def test_a_print_keeps_our_loop(capsys):
    rnn = jaxops.linen.RNN(Elman(lambda a: jax.debug.print("row {}", a[:, 0]) or a))
    outputs = rnn.apply(random_variables(rnn), X, seq_lengths=LENGTHS)
    jax.effects_barrier()
    assert not outputs[~REAL].any()
    assert capsys.readouterr().out.count("row") == BATCH * STEPS


def test_inside_shard_map():
    params, theirs, ours = modules("linen.GRUCell", activation_fn=nn.relu)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))
    sharded = jax.shard_map(
        ours, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data")
    )
    assert len(chosen(sharded, params, X)) == 1
    assert_same(with_gradients(sharded, params, X), with_gradients(theirs, params, X))


def test_a_linen_interceptor_sees_the_cells_layers():
    def double_dense(call, args, kwargs, context):
        result = call(*args, **kwargs)
        return 2 * result if context.module.path == ("cell", "hi") else result

    params, theirs, ours = modules("linen.LSTMCell")
    plain = ours(params, X)
    with nn.intercept_methods(double_dense):
        actual, expected = ours(params, X, mask=np.ones_like(REAL)), theirs(params, X)
    assert_same(actual, expected)
    assert not jnp.allclose(actual, plain, atol=0.01)


@pytest.mark.parametrize("cell", ["nnx.OptimizedLSTMCell", "linen.LSTMCell"])
@pytest.mark.version_independent
def test_complex_numbers(cell):
    params, theirs, ours = modules(cell)
    x, carry = X * 0.1j, tuple(part.astype(jnp.complex64) for part in CARRY)
    expected = theirs(params, x, initial_carry=carry)
    assert expected.imag.any()
    np.testing.assert_allclose(ours(params, x, initial_carry=carry), expected, atol=1e-5)


@pytest.mark.parametrize("cell", ["nnx.GRUCell", "linen.GRUCell"])
def test_a_second_eager_call_compiles_nothing_and_sees_what_has_changed(cell):
    scale = 1.0
    params, theirs, ours = modules(cell, activation_fn=lambda a: scale * nn.relu(a))
    options = {"seq_lengths": LENGTHS, "resets": RESETS, "reverse": True}
    ours(params, X, **options)
    others = randomised(params, 0)
    with compilations() as events:
        ours(others, X, **options)
    assert not events
    ours(params, X)
    scale = 0.5
    assert_same(ours(params, X), theirs(params, X))


def test_a_deep_copy_keeps_the_kernel(implementation):
    rnn = jaxops.nnx.RNN(nnx_cell(nnx.LSTMCell, **ZEROS), implementation=implementation)
    assert chosen(copy.deepcopy(rnn), X) == [implementation]
    rnn = copy.deepcopy(jaxops.linen.RNN(nn.LSTMCell(HIDDEN), implementation=implementation))
    assert chosen(rnn.apply, random_variables(rnn), X) == [implementation]
