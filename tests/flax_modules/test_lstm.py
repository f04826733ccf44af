"""The `LSTM` modules: their stored tree, their call, dropout, types and checkpoints."""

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
from tests.flax_modules.pairs import chosen
from tests.support.cases import (
    EVERYTHING,
    assert_close,
    assert_identical,
    assert_same,
    make_case,
    make_stack,
)

pytestmark = [pytest.mark.optimize(False), pytest.mark.usefixtures("cpu")]
both_apis = pytest.mark.parametrize("api", ["nnx", "linen"])

LAYERS, CARRIES = make_stack([(4, 4), (2,)], peephole=True)
SIZES = {"bidirectional": (True, False), "peephole": True}  # With H of (4, 2), those of LAYERS.
X = make_case().x
KEY = jax.random.key(0)


def ported(api, layers=LAYERS, **options):
    """A module that can be called, with these weights."""
    if api == "nnx":
        return jaxops.nnx.LSTM.from_weights(layers, **options)
    model, variables = jaxops.linen.LSTM.from_weights(layers, **options)
    return model.bind(variables)


def new_params(api, hidden, **options):
    if api == "nnx":
        return nnx.to_pure_dict(nnx.state(jaxops.nnx.LSTM(3, hidden, rngs=nnx.Rngs(0), **options)))
    return jaxops.linen.LSTM(hidden, **options).init(KEY, X)["params"]


def shapes(function):
    return jax.tree.map(lambda a: a.shape, jax.eval_shape(function))


@both_apis
def test_the_parameter_tree_that_checkpoints_hold(api):
    options = {"bidirectional": [True, False], "peephole": [False, True]}
    first = {"kernel": (3, 16), "recurrent_kernel": (4, 16), "bias": (16,)}
    assert shapes(lambda: new_params(api, [4, 5], **options)) == {
        "forward_0": first,
        "backward_0": first,
        "forward_1": {
            "kernel": (8, 20),
            "recurrent_kernel": (5, 20),
            "bias": (20,),
            "peephole": (3, 5),
        },
    }
    assert shapes(lambda: new_params(api, 4)) == {"forward_0": first}


def test_dropout_adds_only_its_stream_to_the_state():
    state = shapes(lambda: new_params("nnx", 4, num_layers=2, dropout=0.5))
    assert state.keys() == {"forward_0", "forward_1", "rngs"}
    assert state["rngs"] == {"count": (), "key": ()}


@both_apis
def test_initial_values(api):
    params = jax.device_get(new_params(api, 64, bidirectional=True, peephole=True))
    forward, backward = params["forward_0"], params["backward_0"]
    assert forward["kernel"].std() == pytest.approx(3**-0.5, rel=0.1)
    for gate in np.split(forward["recurrent_kernel"], 4, axis=1):
        assert_close(gate.T @ gate, np.eye(64))
    assert not forward["bias"].any()
    assert not forward["peephole"].any()
    assert not np.allclose(forward["kernel"], backward["kernel"])


@both_apis
def test_each_initialiser_makes_its_own_parameter(api):
    values = {"kernel": 1.0, "recurrent_kernel": 2.0, "bias": 3.0}
    inits = {f"{name}_init": jax.nn.initializers.constant(v) for name, v in values.items()}
    params = new_params(api, 4, **inits)["forward_0"]
    assert {name: np.unique(array).item() for name, array in params.items()} == values


def test_linen_gives_back_partitioned_parameters_as_arrays():
    init = nn.with_partitioning(nn.initializers.ones, (None, "model"))
    model = jaxops.linen.LSTM(4, kernel_init=init, recurrent_kernel_init=init)
    variables = model.init(KEY, X)
    assert nn.get_partition_spec(variables)["params"]["forward_0"]["kernel"] == jax.P(None, "model")
    assert_identical(model.bind(variables).to_weights()[0][0].kernel, np.ones((3, 16), "f4"))


@both_apis
@pytest.mark.version_independent
def test_a_call_is_stacked_lstm(api):
    case = make_case(**EVERYTHING, gate_fn="tanh", activation_fn="relu")
    options = case.options | {"reverse": True, "time_major": True, "checkpoint_every": 4}
    x, flags = case.x.swapaxes(0, 1), jax.tree.map(np.transpose, case.flags)
    expected = jaxops.stacked_lstm(LAYERS, x, initial_carry=CARRIES, **flags, **options)
    assert_same(ported(api, **options)(x, initial_carry=CARRIES, **flags), expected, tolerance=0)


@both_apis
@pytest.mark.version_independent
def test_reset_carry_reaches_the_stack_in_the_modules_type(api):
    fresh = jax.tree.map(lambda a: a[0], CARRIES)
    options = {"resets": X[..., 0] > 0, "reset_carry": fresh}
    assert_same(ported(api)(X, **options), jaxops.stacked_lstm(LAYERS, X, **options), tolerance=0)
    carries, ys = jax.eval_shape(lambda: ported(api, dtype=jnp.bfloat16)(X, **options))
    assert (carries[0][0].c.dtype, ys.dtype) == (jnp.float32, jnp.bfloat16)


@both_apis
def test_implementation(api, implementation):
    assert chosen(lambda: ported(api, implementation=implementation)(X)) == [implementation] * 3


@both_apis
def test_weights_come_back_as_they_went_in(api):
    first, second = LAYERS
    layers = (first, (second[0]._replace(peephole=None),))
    assert_same(ported(api, layers).to_weights(), layers, tolerance=0)


@both_apis
def test_a_step_may_donate_the_parameters_and_leave_the_callers_weights(api):
    weights = jax.tree.map(jnp.array, LAYERS[0][0])
    model = ported(api, [(weights, weights)])
    params = nnx.state(model) if api == "nnx" else model.variables
    jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(params)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(params))
    assert_identical(weights, LAYERS[0][0])


@both_apis
def test_the_weights_given_back_outlive_a_step_that_donates_the_parameters(api):
    model = ported(api)
    layers = model.to_weights()
    for leaf in jax.tree.leaves(nnx.state(model) if api == "nnx" else model.variables):
        leaf.delete()
    assert_identical(layers, LAYERS)


@both_apis
@pytest.mark.parametrize(
    "option",
    [
        {"forget_bias": 1.0},
        {"cell_clip": 3.0},
        {"gate_fn": jax.nn.hard_sigmoid},
        {"activation_fn": "relu"},
        {"reverse": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_to_weights_leaves_no_option_behind_unasked(api, option):
    model = ported(api, **option)
    with pytest.raises(ValueError, match=rf"do not hold this LSTM's {next(iter(option))}, .*raw="):
        model.to_weights()
    assert_identical(model.to_weights(raw=True), LAYERS)


@both_apis
def test_options_that_equal_the_defaults_are_not_refused(api):
    model = ported(api, cell_clip=-1.0, gate_fn=jax.nn.sigmoid, activation_fn=jnp.tanh)
    assert_identical(model.to_weights(), LAYERS)


@both_apis
def test_a_folded_forget_bias_gives_the_same_model(api):
    model, clipped = ported(api, forget_bias=1.5), ported(api, forget_bias=1.5, cell_clip=0.5)
    with pytest.raises(ValueError, match="Pass fold_forget_bias=True"):
        model.to_weights()
    layers = model.to_weights(fold_forget_bias=True)
    assert_close(jaxops.stacked_lstm(layers, X), model(X))
    with pytest.raises(ValueError, match="LSTM's cell_clip, so alone"):
        clipped.to_weights(fold_forget_bias=True)
    assert_identical(clipped.to_weights(fold_forget_bias=True, raw=True), layers)


class Encoder(nn.Module):
    lstm: nn.Module

    def __call__(self, x):
        return self.lstm(x, deterministic=False)


def train_nnx(model):
    return nnx.clone(model)(X, rngs=KEY), model(X, rngs=KEY)


def train_linen(lstm):
    model, rngs = nn.remat(Encoder)(lstm), {"params": KEY, "dropout": KEY}
    return model.apply(model.init(rngs, X), X, rngs=rngs)


ONE_LAYER = LAYERS[:1]
WITH_UNUSED_DROPOUT = {
    "nnx": lambda: train_nnx(jaxops.nnx.LSTM(3, 4, dropout=0.5, rngs=nnx.Rngs(0))),
    "nnx, ported": lambda: train_nnx(jaxops.nnx.LSTM.from_weights(ONE_LAYER, dropout=0.5)),
    "linen": lambda: train_linen(jaxops.linen.LSTM(4, dropout=0.5)),
    "linen, ported": lambda: train_linen(jaxops.linen.LSTM.from_weights(ONE_LAYER, dropout=0.5)[0]),
    "function": lambda: jaxops.stacked_lstm(ONE_LAYER, X, dropout=0.5, key=KEY),
}


@pytest.mark.parametrize("name", WITH_UNUSED_DROPOUT)
def test_dropout_in_one_layer_warns_once_at_the_callers_line(name):
    run = WITH_UNUSED_DROPOUT[name]
    with pytest.warns(UserWarning, match="dropout=0.5 does nothing in a stack of one") as caught:
        jax.eval_shape(run)
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, run.__code__.co_firstlineno)]


def test_linen_with_lists_can_be_a_static_argument():
    lists = {name: [True, False] for name in ("bidirectional", "peephole")}
    tuples = {name: tuple(values) for name, values in lists.items()}
    assert hash(jaxops.linen.LSTM([4, 2], **lists)) == hash(jaxops.linen.LSTM((4, 2), **tuples))


def test_linen_learns_an_activation_that_is_a_module():
    layers = [LAYERS[0][:1]]
    model, variables = jaxops.linen.LSTM.from_weights(layers, activation_fn=nn.PReLU())
    new = jax.eval_shape(model.init, KEY, X)["params"]
    assert new.keys() == {"forward_0", "activation_fn"}

    def loss(slope):
        params = variables["params"] | {"activation_fn": {"negative_slope": slope}}
        return model.apply({"params": params}, X)[1].sum()

    def expected(slope):
        leaky = functools.partial(jax.nn.leaky_relu, negative_slope=slope)
        return jaxops.stacked_lstm(layers, X, activation_fn=leaky)[1].sum()

    assert_close(*(jax.jit(jax.grad(f))(np.float32(0.3)) for f in (loss, expected)))


def test_gradients_reach_the_parameters_of_both_apis():
    def loss(run):
        return jnp.sum(run(X)[1] ** 2)

    model, variables = jaxops.linen.LSTM.from_weights(LAYERS)
    expected = jax.grad(lambda layers: loss(functools.partial(jaxops.stacked_lstm, layers)))(LAYERS)
    grads = jax.grad(lambda variables: loss(model.bind(variables)))(variables)
    assert_close(model.bind(grads).to_weights(), expected)
    assert_close(nnx.to_pure_dict(nnx.grad(loss)(ported("nnx"))), grads["params"])


def test_nnx_dropout_follows_train_eval_and_view():
    model, plain = ported("nnx", dropout=0.5, rngs=nnx.Rngs(dropout=1)), ported("nnx")(X)[1]
    step = nnx.jit(lambda model: model(X)[1])
    first, second = step(model), step(model)
    assert not np.allclose(first, plain)
    assert not np.allclose(first, second)
    assert_identical(model(X, deterministic=True)[1], plain)
    assert_identical(nnx.view(model, deterministic=True)(X)[1], plain)
    model.eval()
    assert_identical(model(X)[1], plain)
    assert not np.allclose(model(X, deterministic=False)[1], plain)
    model.train()
    assert not np.allclose(model(X)[1], plain)


def test_nnx_dropout_takes_its_key_from_a_call():
    model = ported("nnx", dropout=0.5)
    expected = jaxops.stacked_lstm(LAYERS, X, dropout=0.5, key=nnx.Rngs(3).default())
    for rngs in nnx.Rngs(0, dropout=3), nnx.Rngs(3).default, nnx.Rngs(3).default():
        assert_identical(model(X, rngs=rngs), expected)
    with pytest.raises(ValueError, match="dropout needs rngs"):
        model(X)


def test_linen_dropout_follows_deterministic_and_its_stream():
    model, variables = jaxops.linen.LSTM.from_weights(LAYERS, dropout=0.5)
    plain = ported("linen")(X)[1]

    def train(seed):
        rngs = {"dropout": jax.random.key(seed)}
        return model.apply(variables, X, deterministic=False, rngs=rngs)[1]

    assert_identical(train(1), train(1))
    assert not np.allclose(train(1), train(2))
    assert_identical(model.apply(variables, X, deterministic=True)[1], plain)
    assert_identical(model.clone(deterministic=True).apply(variables, X)[1], plain)
    with pytest.raises(ValueError, match="deterministic"):
        model.apply(variables, X)


@both_apis
@pytest.mark.version_independent
def test_mixed_precision_casts_all_but_c(api):
    model = ported(api, dtype=jnp.bfloat16)
    assert {a.dtype.name for a in jax.tree.leaves(model.to_weights())} == {"float32"}
    layers, x = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (LAYERS, X))
    carries = [[(c, h.astype(jnp.bfloat16)) for c, h in row] for row in CARRIES]
    expected = jaxops.stacked_lstm(layers, x, initial_carry=carries)
    assert_same(model(X, initial_carry=list(map(list, CARRIES))), expected, tolerance=0)


@both_apis
def test_param_dtype(api):
    def types(tree):
        return {a.dtype.name for a in jax.tree.leaves(tree)}

    narrow = jax.tree.map(lambda a: a.astype(np.float16), LAYERS)
    assert types(jax.eval_shape(lambda: new_params(api, 4, param_dtype="bfloat16"))) == {"bfloat16"}
    assert types(ported(api, narrow).to_weights()) == {"float16"}
    assert types(ported(api, narrow, param_dtype=jnp.float32).to_weights()) == {"float32"}


@both_apis
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
@pytest.mark.version_independent
def test_the_zero_carry_is_the_default_and_has_stable_types(api, dtype):
    model = ported(api, dtype=dtype)
    carries, _ = model(X, seq_lengths=[0] * len(X))
    assert_same(model.zero_carry(len(X)), carries, tolerance=0)


def test_nnx_survives_orbax_and_goes_on_with_the_same_dropout(ocp, tmp_path):
    model = ported("nnx", dropout=0.5, rngs=nnx.Rngs(1))
    model(X)  # The stream moves on.
    graph, abstract = nnx.split(
        nnx.eval_shape(lambda: jaxops.nnx.LSTM(3, (4, 2), **SIZES, dropout=0.5, rngs=nnx.Rngs(0)))
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(model))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "model", abstract))
    assert_same(restored.to_weights(), LAYERS, tolerance=0)
    assert_identical(restored(X), model(X))


def test_linen_survives_orbax_and_its_checkpoint_loads_into_nnx(ocp, tmp_path):
    model, twin = jaxops.linen.LSTM((4, 2), **SIZES), ported("nnx")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", jaxops.linen.LSTM.from_weights(LAYERS)[1])
        checkpointer.wait_until_finished()
        variables = checkpointer.restore(tmp_path / "model", jax.eval_shape(model.init, KEY, X))
    assert_identical(model.apply(variables, X), jaxops.stacked_lstm(LAYERS, X))
    nnx.update(twin, jax.tree.map(jnp.negative, variables["params"]))
    assert_same(twin.to_weights(), jax.tree.map(np.negative, LAYERS), tolerance=0)


def test_ported_weights_inside_a_linen_model():
    class Tagger(nn.Module):
        encoder: nn.Module

        def __call__(self, x):
            return self.encoder(x)[1]

    encoder, variables = jaxops.linen.LSTM.from_weights(LAYERS)
    model = Tagger(encoder).bind({"params": {"encoder": variables["params"]}})
    assert_identical(model(X), jaxops.stacked_lstm(LAYERS, X)[1])
    assert_identical(model.encoder.to_weights(), LAYERS)


@both_apis
@pytest.mark.parametrize(
    ("hidden", "options", "error", "message"),
    [
        (0, {}, ValueError, "features must be at least 1"),
        ([], {}, ValueError, "features must be one value, or 1 for the layers"),
        ([4, 2], {"num_layers": 3}, ValueError, "features must be one value, or 3 for"),
        ([4, 2], {"peephole": [True]}, ValueError, "peephole must be one value, or 2 for"),
        (4, {"num_layers": 0}, ValueError, "num_layers must be at least 1"),
        (4, {"bidirectional": 2}, TypeError, "bidirectional must be True or False"),
        (4, {"dropout": 2}, ValueError, "dropout must be between 0 and 1"),
        (4, {"param_dtype": int}, TypeError, "param_dtype must be a floating-point dtype"),
    ],
)
def test_bad_arguments(api, hidden, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: new_params(api, hidden, **options))


@both_apis
def test_bad_weights_and_inputs(api):
    with pytest.raises(ValueError, match=r"directions of layers\[0\] differ in size"):
        ported(api, make_stack([(4, 2)])[0])
    with pytest.raises(ValueError, match=r"inputs must have shape \[\*batch, T, I\]"):
        ported(api)(X[0, 0])
    with pytest.raises(TypeError, match="dtype must be a floating-point dtype"):
        ported(api, dtype=int)(X)


def test_linen_has_no_weights_until_it_is_bound():
    with pytest.raises(ValueError, match=r"model.bind\(variables\)"):
        jaxops.linen.LSTM(4).to_weights()


def test_linen_gives_the_weights_that_a_call_would_use():
    _, variables = jaxops.linen.LSTM.from_weights(LAYERS)
    ((weights,),) = jaxops.linen.LSTM(4).bind(variables).to_weights()
    assert weights.peephole is None
    with pytest.raises(ValueError, match="lack params/backward_1/kernel"):
        jaxops.linen.LSTM((4, 2), bidirectional=True).bind(variables).to_weights()


def test_a_seed_or_a_key_in_the_place_of_rngs_is_named():
    layers = [(jaxops.LSTMWeights(np.ones((1, 4)), np.ones((1, 4)), np.ones(4)),)]
    with pytest.raises(TypeError, match=r"rngs must be an nnx\.Rngs"):
        jaxops.nnx.LSTM(1, 1, rngs=0)
    with pytest.raises(TypeError, match=r"rngs must be an nnx\.Rngs"):
        jaxops.nnx.LSTM.from_weights(layers, dropout=0.1, rngs=jax.random.key(0))
