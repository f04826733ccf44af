"""Any cell that keeps its rows apart runs on our loop, as `lax.scan` of the cell would run it."""

import copy
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

import jaxops
import jaxops.linen
import jaxops.nnx
from tests.flax_modules.pairs import (
    BATCH,
    CARRY,
    FEATURES,
    HIDDEN,
    LENGTHS,
    REAL,
    STEPS,
    Elman,
    X,
    chosen,
    modules,
    nnx_cell,
    normal,
    random_variables,
)
from tests.support.cases import assert_same
from tests.support.programs import compilations

pytestmark = pytest.mark.optimize(False)

KEY = jax.random.key(0)
RESETS, MASK = np.random.default_rng(0).random((2, BATCH, STEPS)) < [[[0.3]], [[0.8]]]
ZEROS = dict.fromkeys(["kernel_init", "recurrent_kernel_init"], nn.initializers.zeros)


class NormedCell(nn.RNNCellBase):
    """A layer norm, a dictionary for a carry and for an output, and code for one batch axis."""

    num_feature_axes = 1

    @nn.compact
    def __call__(self, carry, x):
        gates = nn.LayerNorm()(nn.Dense(2 * HIDDEN)(jnp.concatenate([x, carry["h"]], axis=1)))
        z, n = nn.sigmoid(gates[:, :HIDDEN]), nn.softplus(gates[:, HIDDEN:])
        h = z * carry["h"] + (1 - z) * n
        total = carry["total"] + h.mean(axis=1)
        return {"h": h, "total": total}, {"y": h / x.shape[0], "z": z.max(axis=1)}

    def initialize_carry(self, key, shape):
        return {"h": jnp.zeros((shape[0], HIDDEN)), "total": jnp.zeros(shape[0])}


class TwoLayers(nnx.GRUCell):
    def __init__(self):
        super().__init__(FEATURES, HIDDEN, rngs=nnx.Rngs(0), **ZEROS)
        self.norm = nnx.BatchNorm(HIDDEN, use_running_average=True, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0))
        self.lora = nnx.LoRALinear(HIDDEN, 2, lora_rank=2, rngs=nnx.Rngs(0))

    @nnx.remat
    def __call__(self, h, x):
        h, y = super().__call__(h, x)
        return h, self.lora(self.dropout(self.norm(y)))


CELLS = {
    "linen.LSTMCell": lambda: nn.LSTMCell(HIDDEN),
    "linen.GRUCell": lambda: nn.GRUCell(HIDDEN),
    "linen.MGUCell": lambda: nn.MGUCell(HIDDEN),
    "linen.SimpleCell": lambda: nn.SimpleCell(HIDDEN, activation_fn=nn.PReLU(), residual=True),
    "linen.ConvLSTMCell": lambda: nn.ConvLSTMCell(2, (2,)),
    "linen.remat": lambda: nn.remat(nn.GRUCell)(HIDDEN),
    "linen.own": NormedCell,
    "nnx.OptimizedLSTMCell": lambda: nnx_cell(activation_fn=nnx.relu, **ZEROS),
    "nnx.GRUCell": lambda: nnx_cell(nnx.GRUCell, **ZEROS),
    "nnx.SimpleCell": lambda: nnx_cell(nnx.SimpleCell, **ZEROS),
    "nnx.own": TwoLayers,
}


def randomised(tree, seed):
    seeds = itertools.count(seed)
    return jax.tree.map(lambda a: normal(next(seeds), *a.shape, dtype=a.dtype) / 2, tree)


def as_functions(name):
    """Parameters, inputs and a carry; and the cell and our `RNN` as functions of parameters."""
    cell, x = CELLS[name](), normal(0, BATCH, STEPS, 4, 2) if "Conv" in name else X
    if name.startswith("nnx"):
        graph, params, rest = nnx.split(cell, nnx.Param, ...)
        bind = functools.partial(nnx.merge, graph, rest, copy=True)
        carry = cell.initialize_carry(x[:, 0].shape, nnx.Rngs(0))
        return (
            (randomised(params, 10), x, randomised(carry, 50)),
            lambda params, *args: bind(params)(*args),
            lambda params, x, **options: jaxops.nnx.RNN(bind(params))(x, **options),
        )
    carry = jax.eval_shape(lambda: cell.initialize_carry(KEY, x[:, 0].shape))
    params = randomised(jax.eval_shape(cell.init, KEY, carry, x[:, 0])["params"], 10)
    rnn = jaxops.linen.RNN(cell)
    return (
        (params, x, randomised(carry, 50)),
        lambda params, *args: cell.apply({"params": params}, *args),
        lambda params, x, **options: rnn.apply({"params": {"cell": params}}, x, **options),
    )


def select(flags, rows, otherwise):
    return jax.tree.map(
        lambda a, b: jnp.where(flags.reshape(-1, *[1] * (b.ndim - 1)), a, b), rows, otherwise
    )


def plain_loop(cell, x, carry, fresh, live, resets, reverse):
    """The rules of docs/sequences.md. Going backwards, a reset waits for the next live step."""

    def step(state, here):
        (carry, waiting), (x, live, reset) = state, here
        new, y = cell(select(waiting if reverse else reset, fresh, carry), x)
        state = select(live, (new, reset), (carry, waiting))
        return state, select(live, y, jax.tree.map(jnp.zeros_like, y))

    sequences = x.swapaxes(0, 1), live.T, resets.T
    (last, _), ys = lax.scan(step, (carry, jnp.zeros(BATCH, bool)), sequences, reverse=reverse)
    return last, jax.tree.map(lambda y: y.swapaxes(0, 1), ys)


def with_gradients(function, *args):
    def both(*args):
        results, pullback = jax.vjp(function, *args)
        return results, pullback(randomised(results, 70))

    return jax.jit(both)(*args)


@pytest.mark.parametrize(
    ("name", "reverse"),
    [*zip(CELLS, itertools.cycle([False, True])), ("linen.GRUCell", False), ("nnx.GRUCell", True)],
)
@pytest.mark.version_independent(except_for="own|remat|Conv")
def test_every_option_matches_a_scan_of_the_cell(name, reverse):
    (params, x, carry), cell, rnn = as_functions(name)
    fresh, live = jax.tree.map(lambda a: a[0], randomised(carry, 60)), REAL & MASK
    options = {"seq_lengths": LENGTHS, "mask": MASK, "resets": RESETS, "reverse": reverse}
    options |= {
        "return_carry": True,
        "keep_order": True,
        "checkpoint_every": 4 if reverse else None,
    }

    def ours(params, x, carry, fresh):
        x = jnp.where(live.reshape(live.shape + (1,) * (x.ndim - 2)), x, jnp.nan)
        return rnn(params, x, initial_carry=carry, reset_carry=fresh, **options)

    def plain(params, x, carry, fresh):
        return plain_loop(functools.partial(cell, params), x, carry, fresh, live, RESETS, reverse)

    args = params, x, carry, fresh
    assert_same(with_gradients(ours, *args), with_gradients(plain, *args), 3e-5)


@pytest.mark.parametrize("name", [name for name in CELLS if "Conv" not in name])
@pytest.mark.usefixtures("simd")
def test_the_kernel_takes_the_cell(name):
    (params, x, _), _, rnn = as_functions(name)
    assert chosen(rnn, params, x) == ["simd"]


@pytest.mark.parametrize("name", ["linen.GRUCell", "nnx.GRUCell"])
@pytest.mark.version_independent
def test_a_missing_initial_carry_is_the_reset_carry(name):
    (params, x, carry), _, rnn = as_functions(name)
    expected = rnn(params, x, initial_carry=jnp.tile(carry[0], (BATCH, 1)))
    assert_same(rnn(params, x, reset_carry=carry[0]), expected, 0)


@jax.custom_vjp
def clip_gradient(bound, x):
    return x


clip_gradient.defvjp(lambda bound, x: (x, bound), lambda bound, d: (None, d.clip(-bound, bound)))


def in_substeps(a):
    def step(a, rate):
        return a + rate * jnp.sin(a), a

    last, every = lax.scan(step, a, jnp.array([0.1, 0.5, 0.9]), reverse=True)
    return last + every[0] - every[2] ** 2


TABLE = normal(5, HIDDEN, HIDDEN)
ROW_WISE = {
    "where": lambda a: jnp.where(a > 0, a, jnp.zeros(a.shape)) + jnp.ones(len(a))[:, None],
    "a tiled row": lambda a: a * jnp.tile(TABLE[0], (len(a), 1)),
    "transposes": lambda a: (TABLE @ a.T).T + jnp.einsum("bi,bj->jbi", a, a).sum(0),
    "heads": lambda a: jnp.tile(a, 2).reshape(len(a), 2, -1).swapaxes(0, 1).prod(0),
    "batched product": lambda a: (a[:, None] @ jnp.sin(a[:, :, None] * TABLE))[:, 0],
    "along": lambda a: jnp.sort(a).cumsum(1)[:, ::-1] + lax.top_k(a, 1)[0] + jnp.roll(a, 1, 1),
    "pieces": lambda a: jnp.pad(jnp.stack(jnp.unstack(a, axis=1)[1:], 1), [(0, 0), (1, 0)]),
    "look-ups": lambda a: TABLE[a.argmax(1)] * jnp.take_along_axis(a, a.argsort(1), 1),
    "one-hot": lambda a: a * nn.one_hot(a.argmin(1), HIDDEN) + a[:, np.array([0, 0, 3, 2, 1])],
    "updates": lambda a: a.at[:, 1].set(a[:, 0]).at[:, np.array([2, 4])].add(1),
    "dynamic": lambda a: lax.dynamic_update_slice(a, lax.dynamic_slice_in_dim(a, 3, 2, 1), (0, 1)),
    "pool": lambda a: nn.avg_pool(a[..., None], (2,), padding="SAME")[..., 0],
    "fft": lambda a: jnp.fft.fft(a).real,
    "custom_jvp": lambda a: (
        nn.relu(a) + nn.log_softmax(a) + jax.nn.mish(a) + jnp.logaddexp(a, TABLE[0])
    ),
    "custom_vjp": lambda a: clip_gradient(0.1, a),
    "scan": in_substeps,
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_functions_of_one_row_match_flax(name):
    theirs, ours = nn.RNN(Elman(ROW_WISE[name])), jaxops.linen.RNN(Elman(ROW_WISE[name]))
    variables, x = random_variables(theirs), normal(0, HIDDEN, 3, FEATURES)  # B is H, to confuse.
    assert len(chosen(ours.apply, variables, x)) == 1
    assert_same(*(with_gradients(rnn.apply, variables, x) for rnn in (ours, theirs)), 1e-4)


def test_rules_inside_a_scan_are_told_apart():
    def clipped(bound):
        clip = jax.custom_vjp(lambda a: a)
        clip.defvjp(lambda a: (a, None), lambda _, g: (jnp.clip(g, -bound, bound),))
        return lambda a: lax.fori_loop(0, 2, lambda _, a: clip(a), a)

    cell = Elman(lambda a: clipped(0.01)(a) + clipped(0.3)(a))
    theirs, ours = nn.RNN(cell), jaxops.linen.RNN(cell)
    variables = random_variables(theirs)
    assert len(chosen(ours.apply, variables, X)) == 1
    assert_same(*(with_gradients(rnn.apply, variables, X) for rnn in (ours, theirs)), 1e-4)


@pytest.mark.version_independent
def test_higher_derivatives_follow_a_custom_rule():
    def curvature(rnn_type):
        rnn = rnn_type(Elman(nn.softplus))
        gradient = jax.grad(lambda x: rnn.apply(random_variables(rnn), x).var())
        return jax.jit(lambda: jax.jvp(gradient, (X,), (X,)))()

    assert_same(curvature(jaxops.linen.RNN), curvature(nn.RNN))


@pytest.mark.parametrize("batch", [(), (1,), (2, 3), (1, 2)])
@pytest.mark.version_independent(except_for="batch2")
def test_a_convolution_with_any_batch_axes(batch):
    theirs, ours = (rnn(nn.ConvLSTMCell(2, (2, 2))) for rnn in (nn.RNN, jaxops.linen.RNN))
    x = normal(0, *batch, 3, 2, 3, 1)
    variables = random_variables(theirs, x)
    assert chosen(ours.apply, variables, x) == ["xla"]
    run = jax.jit(lambda: [rnn.apply(variables, x, reverse=True) for rnn in (ours, theirs)])
    assert_same(*run())


def test_a_cell_that_takes_ids():
    class Reader(nn.GRUCell):
        num_feature_axes = 0

        @nn.compact
        def __call__(self, h, ids):
            return nn.GRUCell(self.features)(h, nn.Embed(7, 3)(ids))

    theirs, ours = nn.RNN(Reader(HIDDEN)), jaxops.linen.RNN(Reader(HIDDEN))
    ids, options = np.arange(24).reshape(BATCH, STEPS) % 7, {"initial_carry": CARRY[0]}
    variables = random_variables(theirs, ids, **options)
    expected = theirs.apply(variables, ids, **options) * REAL[..., None]
    assert_same(ours.apply(variables, ids, mask=REAL, **options), expected)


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
