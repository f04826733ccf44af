"""A cell that our loop might get wrong runs in Flax's own, with exactly its results."""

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
    nnx_cell,
    normal,
    random_variables,
)
from tests.support.cases import assert_identical, assert_same

pytestmark = pytest.mark.optimize(False)

KEY = jax.random.key(0)
SQUARE = normal(0, HIDDEN, 2, FEATURES)  # With as many rows as units, shapes give nothing away.
MATRIX = normal(1, HIDDEN, HIDDEN)


@jax.custom_vjp
def normalise_gradient(a):
    return a


normalise_gradient.defvjp(lambda a: (a, None), lambda _, d: (d / jnp.linalg.norm(d),))


@jax.custom_jvp
def centre_tangent(a):
    return a


centre_tangent.defjvp(lambda a, d: (a[0], d[0] - d[0].mean(0)))


@jax.custom_vjp
def sign_gradient(a):
    return a


sign_gradient.defvjp(lambda a: (a, None), lambda _, d: (jnp.sign(d),))

MIXES, PER_ROW = "may mix the rows", "differs from one row to the next"
NOT_ROW_WISE = {
    "mean": (lambda a: a - a.mean(0), MIXES),
    "maximum": (lambda a: a / abs(a).max(), MIXES),
    "transpose": (lambda a: a + a.T, MIXES),
    "only a transpose": (lambda a: a.T, "does not start with the batch axes"),
    "product": (lambda a: MATRIX @ a, MIXES),
    "attention": (lambda a: a @ a.T, MIXES),
    "reshape": (lambda a: a.T.reshape(-1).reshape(a.shape), MIXES),
    "first row": (lambda a: a * a[0], MIXES),
    "roll": (lambda a: jnp.roll(a, 1, 0), MIXES),
    "flip": (lambda a: a[::-1], MIXES),
    "cumsum": (lambda a: a.cumsum(0), MIXES),
    "sort": (lambda a: a.sort(0), MIXES),
    "shift": (lambda a: lax.pad(a, 0.0, [(1, -1, 0), (0, 0, 0)]), MIXES),
    "gather": (lambda a: a[a.argmax(1)], MIXES),
    "scatter": (lambda a: a.at[np.array([1, 3])].set(0), MIXES),
    "update": (lambda a: lax.dynamic_update_slice(a, jnp.ones((1, HIDDEN)), (2, 0)), MIXES),
    "window": (lambda a: nn.avg_pool(a, (2,), padding="SAME"), MIXES),
    "convolution": (lambda a: lax.conv(a[None], MATRIX[..., None], (1,), "SAME")[0], MIXES),
    "fft": (lambda a: jnp.fft.fft2(a).real, MIXES),
    "unknown": (lambda a: lax.cond(MATRIX[0, 0] > 0, jnp.flip, jnp.flip, a), MIXES),
    "scan": (lambda a: lax.scan(lambda c, row: (c + row, c), MATRIX[0], a)[1], MIXES),
    "custom_vjp": (normalise_gradient, MIXES),
    "custom_jvp": (centre_tangent, MIXES),
    "shared custom_vjp": (lambda a: a * sign_gradient(MATRIX[0]), "all the rows share"),
    "per-row array": (lambda a: a * MATRIX, PER_ROW),
    "per-row column": (lambda a: jnp.concatenate([a[:, 1:], MATRIX[:, :1]], 1), PER_ROW),
    "position": (lambda a: a + jnp.arange(len(a))[:, None], PER_ROW),
    "diagonal": (lambda a: a * jnp.eye(HIDDEN), PER_ROW),
    "noise": (lambda a: a + jax.random.normal(KEY, a.shape[1:]), "draws random numbers"),
}


@pytest.mark.parametrize("name", NOT_ROW_WISE)
def test_the_refusal_says_why(name):
    function, reason = NOT_ROW_WISE[name]
    rnn = jaxops.linen.RNN(Elman(function))
    variables = random_variables(nn.RNN(Elman(jnp.tanh)))
    with pytest.raises(ValueError, match=f"^resets needs .* this Elman, which .*{reason}"):
        rnn.apply(variables, SQUARE, resets=SQUARE[..., 0] > 0)
    assert chosen(rnn.apply, variables, SQUARE) == []


def test_each_added_option_is_refused_and_flaxs_own_are_passed_on():
    theirs, ours = (rnn(Elman(lambda a: a - a.mean(0))) for rnn in (nn.RNN, jaxops.linen.RNN))
    variables = random_variables(theirs)
    options = {"seq_lengths": LENGTHS, "initial_carry": CARRY[0], "return_carry": True}
    expected = theirs.apply(variables, X, reverse=True, **options)
    assert_same(
        ours.apply(variables, X, reverse=True, implementation="xla", **options), expected, 0
    )
    added = {
        "mask": REAL,
        "reset_carry": MATRIX[0],
        "checkpoint_every": 2,
        "implementation": "simd",
    }
    for name, value in added.items():
        with pytest.raises(ValueError, match=f"^{name}.* needs jaxops's loop"):
            ours.apply(variables, X, **{name: value})


def test_rows_that_are_mixed_through_a_named_axis():
    def run(rnn_type):
        rnn = rnn_type(Elman(lambda a: a - lax.pmean(a, "rows")))
        variables = random_variables(nn.RNN(Elman(jnp.tanh)))
        apply = jax.vmap(lambda x, n: rnn.apply(variables, x, seq_lengths=n), axis_name="rows")
        return apply(X, jnp.asarray(LENGTHS))

    assert_same(run(jaxops.linen.RNN), run(nn.RNN), 0)


class Stateful(nn.RNNCellBase):
    kind: str
    num_feature_axes = 1

    @nn.compact
    def __call__(self, h, x):
        h = jnp.tanh(nn.Dense(HIDDEN)(x) + h)
        if self.kind == "dropout":
            h = nn.Dropout(0.5, broadcast_dims=(0,))(h, deterministic=not self.has_rng("dropout"))
        elif self.kind == "sow":
            self.sow("intermediates", "h", h)
        elif self.kind == "count":
            self.variable("counts", "n", lambda: 0).value += 1
        return h, h

    def initialize_carry(self, key, shape):
        return jnp.zeros((BATCH, HIDDEN))


STATEFUL = {
    "dropout": ({"split_rngs": {"params": False, "dropout": True}}, "draws random numbers"),
    "sow": ({"variable_axes": {"intermediates": 0}}, "changes a variable"),
    "count": ({"variable_carry": "counts"}, "changes a variable"),
    "weights for each step": (
        {
            "variable_axes": {"params": 0},
            "variable_broadcast": False,
            "split_rngs": {"params": True},
        },
        "variable",
    ),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_linen_cells_that_draw_keys_or_change_variables(kind):
    options, reason = STATEFUL[kind]
    theirs, ours = (rnn(Stateful(kind), **options) for rnn in (nn.RNN, jaxops.linen.RNN))
    given = {"counts": {"cell": {"n": 3}}} if kind == "count" else {}
    settings = {"rngs": {"params": KEY, "dropout": jax.random.key(1)}, "mutable": True}

    def twice(rnn, x, **flags):
        return rnn(x, **flags), rnn(x)

    expected = theirs.apply(given, X, method=twice, **settings)
    assert_identical(ours.apply(given, X, method=twice, **settings), expected)
    variables = given | {"params": expected[1]["params"]}
    settings["mutable"] = ["counts", "intermediates"]
    assert_identical(*(rnn.apply(variables, X, **settings) for rnn in (ours, theirs)))
    with pytest.raises(ValueError, match=f"this Stateful, which .*{reason}"):
        ours.apply(variables, X, resets=REAL, **settings)


@pytest.mark.parametrize("kind", ["dropout", "sow"])
def test_the_same_cells_run_on_our_loop_when_they_do_neither(kind):
    rnn = jaxops.linen.RNN(Stateful(kind), **STATEFUL[kind][0])
    assert len(chosen(rnn.apply, random_variables(rnn), X)) == 1


class WithLayer(nnx.SimpleCell):
    def __init__(self, layer):
        super().__init__(FEATURES, HIDDEN, rngs=nnx.Rngs(0))
        self.layer = layer

    def __call__(self, h, x):
        return super().__call__(self.layer(h), x)


class Counter(nnx.Module):
    def __init__(self):
        self.count = nnx.Variable(jnp.zeros(()))

    def __call__(self, h):
        self.count[...] += 1
        return h


NNX_LAYERS = {
    "batch norm": lambda: nnx.BatchNorm(HIDDEN, rngs=nnx.Rngs(0)),
    "dropout": lambda: nnx.Dropout(0.5, broadcast_dims=(0,), rngs=nnx.Rngs(0)),
    "counter": Counter,
}


@pytest.mark.parametrize("layer", NNX_LAYERS)
def test_nnx_cells_that_draw_keys_or_change_variables(layer):
    def run(rnn_type, **flags):
        rnn, rngs = rnn_type(WithLayer(NNX_LAYERS[layer]())), nnx.Rngs(1)
        outputs = rnn(X, seq_lengths=LENGTHS, rngs=rngs, **flags)
        return outputs, nnx.state((rnn, rngs), nnx.Not(nnx.RngKey))

    assert_identical(run(jaxops.nnx.RNN), run(nnx.RNN))
    with pytest.raises(
        ValueError, match=r"this WithLayer, which (changes a variable|draws random)"
    ):
        run(jaxops.nnx.RNN, resets=REAL)


def test_a_callback_sees_the_whole_batch():
    shapes = []
    cell = WithLayer(lambda h: jax.debug.callback(lambda h: shapes.append(h.shape), h) or h)
    jaxops.nnx.RNN(cell)(X)
    jax.effects_barrier()
    assert shapes == [(BATCH, HIDDEN)] * STEPS


def test_nnx_weights_for_each_step():
    cell = nnx_cell()
    shared = jaxops.nnx.RNN(cell, state_axes={nnx.Param: None})
    assert len(chosen(lambda rnn: rnn(X), shared)) == 1
    nnx.update(cell, jax.tree.map(lambda p: normal(4, STEPS, *p.shape), nnx.state(cell, nnx.Param)))
    theirs, ours = (rnn(cell, state_axes={nnx.Param: 0}) for rnn in (nnx.RNN, jaxops.nnx.RNN))
    assert_same(ours(X), theirs(X), 0)


def test_a_carry_that_the_rows_share():
    class Clocked(nn.RNNCellBase):
        num_feature_axes = 1

        def __call__(self, t, x):
            return t + 1, x * t

    theirs, ours = (rnn(Clocked(), return_carry=True) for rnn in (nn.RNN, jaxops.linen.RNN))
    assert_same(ours.apply({}, X, initial_carry=0.0), theirs.apply({}, X, initial_carry=0.0), 0)
    with pytest.raises(ValueError, match=r"a carry that does not start with the axes \(4,\)"):
        ours.apply({}, X, initial_carry=0.0, mask=REAL)
