"""Any cell that keeps its rows apart runs on our loop, as `lax.scan` of the cell would run it."""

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
    KEY,
    LENGTHS,
    MASK,
    REAL,
    RESETS,
    STEPS,
    ZEROS,
    Elman,
    X,
    chosen,
    nnx_cell,
    normal,
    random_variables,
    randomised,
    with_gradients,
)
from tests.support.cases import assert_same
from tests.support.cells import CellCase

pytestmark = pytest.mark.optimize(False)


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

    def step(params, *row):
        """A cell may read the size of its batch, so every row is this one."""
        rows = jax.tree.map(lambda a: lax.broadcast(a, [BATCH]), row)
        return jax.tree.map(lambda a: a[0], cell(params, *rows))

    def plain(params, x, carry, fresh):
        floats = params, carry, fresh, x
        case = CellCase(step, floats, {"mask": live, "resets": RESETS}, {"reverse": reverse})
        return case.expected(*floats)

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
