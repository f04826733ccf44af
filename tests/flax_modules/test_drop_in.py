"""`jaxops.nnx.RNN` and `jaxops.linen.RNN` against the Flax modules that they replace."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx, serialization
from flax.errors import FlaxError, TraceContextError
from jax.sharding import AxisType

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
    X,
    both_apis,
    chosen,
    every_cell,
    modules,
    nnx_cell,
    normal,
    zero_padding,
)
from tests.support.cases import assert_same

pytestmark = pytest.mark.optimize(False)


@every_cell
@pytest.mark.optimize(True)
def test_defaults_match_flax_and_run_on_jaxops(cell):
    params, theirs, ours = modules(cell)
    assert_same(ours(params, X), theirs(params, X))
    assert [choice.op for choice in jaxops.explain(ours, params, X)] == ["recurrent"]


@both_apis
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize(("reverse", "keep_order"), [(False, True), (True, False), (True, True)])
@pytest.mark.version_independent(except_for="True-True-True-True")
def test_options_match_flax(cell, ragged, time_major, reverse, keep_order):
    params, theirs, ours = modules(cell)
    x, real = (X.swapaxes(0, 1), REAL.T) if time_major else (X, REAL)
    options = {
        "initial_carry": CARRY,
        "seq_lengths": LENGTHS if ragged else None,
        "return_carry": True,
        "time_major": time_major,
        "reverse": reverse,
        "keep_order": keep_order,
    }
    carry, outputs = theirs(params, x, **options)
    expected = carry, zero_padding(outputs, real) if ragged else outputs
    assert_same(ours(params, x, **options), expected)


def test_a_call_overrides_the_constructor():
    options = {"return_carry": True, "time_major": True, "reverse": True, "keep_order": True}
    cell = nnx.LSTMCell(FEATURES, HIDDEN, rngs=nnx.Rngs(0))
    theirs, ours = nnx.RNN(cell, **options), jaxops.nnx.RNN(cell, **options)
    assert_same(ours(X), theirs(X))
    overrides = dict.fromkeys(options, False)
    assert_same(ours(X, **overrides), theirs(X, **overrides))

    theirs, ours = (rnn(nn.LSTMCell(HIDDEN), **options) for rnn in (nn.RNN, jaxops.linen.RNN))
    params = ours.init(jax.random.key(0), X)
    assert_same(ours.apply(params, X), theirs.apply(params, X))
    assert_same(ours.apply(params, X, **overrides), theirs.apply(params, X, **overrides))


@both_apis
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("batch", [(), (2, 4)])
@pytest.mark.version_independent
def test_any_number_of_batch_axes(cell, batch, time_major):
    params, theirs, ours = modules(cell)
    x = normal(3, STEPS, *batch, FEATURES) if time_major else normal(3, *batch, STEPS, FEATURES)
    options = {"return_carry": True, "reverse": True, "time_major": time_major}
    assert_same(ours(params, x, **options), theirs(params, x, **options))


@both_apis
@pytest.mark.version_independent
def test_lengths_with_two_batch_axes(cell):
    """Flax picks the wrong final carry here, so the flattened batch is the reference."""
    params, _, ours = modules(cell)
    options = {"return_carry": True, "reverse": True}

    def fold(array):
        return array.reshape(2, 2, *array.shape[1:])

    expected = jax.tree.map(fold, ours(params, X, seq_lengths=LENGTHS, **options))
    assert_same(ours(params, fold(X), seq_lengths=fold(LENGTHS), **options), expected)


@both_apis
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        (jnp.array([4]), {"reverse": True, "keep_order": True}),
        (np.array([4]), {"reverse": True}),
        (4, {}),
    ],
)
@pytest.mark.version_independent
def test_one_length_for_the_whole_batch(cell, lengths, options):
    params, theirs, ours = modules(cell)
    options = options | {"seq_lengths": lengths, "return_carry": True}
    carry, outputs = theirs(params, X, **options)
    assert_same(ours(params, X, **options), (carry, outputs.at[:, 4:].set(0)))


@both_apis
@pytest.mark.version_independent
def test_lengths_broadcast_along_either_batch_axis(cell):
    params, _, ours = modules(cell)
    x = X.reshape(2, 2, STEPS, FEATURES)
    for lengths in np.array([[2], [5]]), np.array([2, 5]):
        expected = ours(params, x, seq_lengths=np.broadcast_to(lengths, (2, 2)))
        assert_same(ours(params, x, seq_lengths=lengths), expected, 0)


@every_cell
@pytest.mark.version_independent(except_for="nnx.Optimized|linen.LSTMCell")
def test_bidirectional_values_and_gradients_match_flax(cell):
    params, theirs, ours = modules(cell, bidirectional=True)
    carries = CARRY, CARRY[::-1]

    def results_and_gradients(module):
        def run(params, x, carries):
            carries, outputs = module(
                params, x, initial_carry=carries, seq_lengths=LENGTHS, return_carry=True
            )
            return carries, zero_padding(outputs)

        results, pull_back = jax.vjp(run, params, X, carries)
        seeds = itertools.count(10)
        return results, pull_back(jax.tree.map(lambda r: normal(next(seeds), *r.shape), results))

    assert_same(
        jax.jit(lambda: results_and_gradients(ours))(),
        jax.jit(lambda: results_and_gradients(theirs))(),
    )


@both_apis
@pytest.mark.parametrize(
    ("dtype", "param_dtype", "x_dtype", "carry_dtype", "tolerance"),
    [
        (jnp.bfloat16, jnp.float32, jnp.float32, None, 3e-2),
        (jnp.bfloat16, jnp.float32, jnp.float32, jnp.bfloat16, 3e-2),
        (jnp.float16, jnp.float16, jnp.float32, None, 4e-3),
        (None, jnp.bfloat16, jnp.bfloat16, None, 3e-2),
        (None, jnp.bfloat16, jnp.bfloat16, jnp.float32, 3e-2),
        (None, jnp.float32, jnp.bfloat16, None, 1e-5),
        (None, jnp.float32, jnp.int32, None, 1e-5),
        (None, jnp.float64, jnp.float32, None, 1e-12),
    ],
)
@pytest.mark.version_independent(except_for="bfloat16-float32-float32-None")
def test_dtypes_match_flax(cell, dtype, param_dtype, x_dtype, carry_dtype, tolerance):
    with jax.enable_x64(param_dtype == jnp.float64):
        params, theirs, ours = modules(cell, dtype=dtype, param_dtype=param_dtype)
        carry = carry_dtype and tuple(part.astype(carry_dtype) for part in CARRY)
        x, options = X.astype(x_dtype), {"initial_carry": carry, "return_carry": True}
        assert_same(ours(params, x, **options), theirs(params, x, **options), tolerance)


@both_apis
@pytest.mark.parametrize(
    ("gate_fn", "activation_fn"),
    [(nn.sigmoid, nn.relu), (nn.hard_sigmoid, nn.soft_sign), (nn.softmax, nn.standardize)],
)
@pytest.mark.version_independent
def test_activations_match_flax(cell, gate_fn, activation_fn):
    params, theirs, ours = modules(cell, gate_fn=gate_fn, activation_fn=activation_fn)
    assert_same(ours(params, X), theirs(params, X), 1e-4)


@every_cell
@pytest.mark.usefixtures("simd")
def test_the_kernel_runs_unless_told_otherwise(cell):
    params, _, ours = modules(cell)
    assert chosen(ours, params, X) == ["simd"]
    assert chosen(lambda x: ours(params, x, implementation="xla"), X) == ["xla"]


def test_the_constructor_takes_implementation():
    cell = nnx.LSTMCell(FEATURES, HIDDEN, rngs=nnx.Rngs(0))
    assert chosen(lambda rnn: rnn(X), jaxops.nnx.RNN(cell, implementation="xla")) == ["xla"]
    rnn = jaxops.linen.RNN(nn.LSTMCell(HIDDEN), implementation="xla")
    assert chosen(rnn.init, jax.random.key(0), X) == ["xla"]


@both_apis
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.optimize(True)
@pytest.mark.version_independent
def test_nan_in_the_padding_reaches_nothing(cell, reverse):
    params, _, ours = modules(cell)

    @jax.jit
    @jax.value_and_grad
    def loss(arguments):
        results = ours(*arguments, seq_lengths=LENGTHS, reverse=reverse, return_carry=True)
        return sum(jnp.sin(result).sum() for result in jax.tree.leaves(results))

    assert_same(loss((params, jnp.where(REAL[..., None], X, jnp.nan))), loss((params, X)), 0)


@both_apis
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
@pytest.mark.version_independent
def test_length_zero_returns_the_initial_carry(cell, dtype):
    params, _, ours = modules(cell, dtype=dtype)
    options = {"initial_carry": CARRY, "return_carry": True, "reverse": True}
    zeros = jnp.zeros((BATCH, STEPS, HIDDEN))
    assert_same(ours(params, X, seq_lengths=0 * LENGTHS, **options), (CARRY, zeros), 0)
    assert_same(ours(params, X[:, :0], **options), (CARRY, zeros[:, :0]), 0)


@both_apis
@pytest.mark.version_independent
def test_traced_lengths_are_clamped(cell):
    params, _, ours = modules(cell)
    run = jax.jit(lambda n: ours(params, X, seq_lengths=n, reverse=True, return_carry=True))
    assert_same(run(jnp.array([9, -2, 4, 7])), run(jnp.array([6, 0, 4, 6])), 0)


@pytest.mark.version_independent
def test_lengths_of_a_type_too_narrow_for_the_number_of_steps():
    params, _, ours = modules("nnx.OptimizedLSTMCell")
    x = normal(3, BATCH, 300, FEATURES)
    narrow, wide = (
        ours(params, x, seq_lengths=jnp.array([255, 0, 1, 200], dtype), reverse=True)
        for dtype in (jnp.uint8, jnp.int32)
    )
    assert_same(narrow, wide, 0)


@both_apis
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.version_independent
def test_resets_equal_running_each_segment_alone(cell, reverse):
    params, theirs, ours = modules(cell)
    resets = np.broadcast_to(np.arange(STEPS) == 2, (BATCH, STEPS))
    segments = [theirs(params, x, reverse=reverse) for x in (X[:, :2], X[:, 2:])]
    expected = jnp.concatenate(segments[::-1] if reverse else segments, axis=1)
    assert_same(ours(params, X, resets=resets, reverse=reverse), expected)


@both_apis
def test_vmap_over_parameters(cell):
    params, theirs, ours = modules(cell)
    ensemble = jax.tree.map(lambda p: jnp.stack([p, -p]), params)
    assert_same(jax.vmap(ours, (0, None))(ensemble, X), jax.vmap(theirs, (0, None))(ensemble, X))


@both_apis
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.version_independent(except_for="Explicit")
def test_a_sharded_batch_stays_sharded(cell, axis_type):
    params, _, ours = modules(cell)
    run = jax.jit(lambda x, n: ours(params, x, seq_lengths=n, reverse=True, return_carry=True))
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        arguments = jax.device_put((X, LENGTHS), jax.P("data"))
        compiled = run.lower(*arguments).compile()
        results = compiled(*arguments)
    assert "all-gather" not in compiled.as_text()
    assert_same(results, run(X, LENGTHS))


@both_apis
def test_errors_name_the_argument(cell):
    params, _, ours = modules(cell)
    with pytest.raises(ValueError, match=r"inputs needs a time and a feature axis.*\(3,\)"):
        ours(params, X[0, 0])
    errors = TypeError, ValueError, FlaxError  # Flax's own, with a note of ours.
    with pytest.raises(errors, match=r"initial_carry, of shape \(2, 5\), suit this .*LSTMCell"):
        ours(params, X, initial_carry=CARRY[0][:2])
    with pytest.raises(errors, match=r"inputs, of shape \(4, 6, 2\)"):
        ours(params, X[..., :2])
    with pytest.raises(
        (*errors, AttributeError), match=r"initial_carry, of shape \(\(4, 5\), None"
    ):
        ours(params, X, initial_carry=(CARRY[0], None))
    with pytest.raises(ValueError, match=r"resets must have shape \(4, 6\).*inputs without"):
        ours(params, X, resets=REAL.T)
    with pytest.raises(ValueError, match=r"reset_carry\[0\] must have shape \(5,\)"):
        ours(params, X, initial_carry=CARRY, reset_carry=CARRY)
    with pytest.raises(ValueError, match=r"seq_lengths must have shape \(4,\) .* broadcasts"):
        ours(params, X, seq_lengths=[1, 2])
    with pytest.raises(ValueError, match="seq_lengths must be between 0 and 6, got 7"):
        ours(params, X, seq_lengths=[7])


def test_nnx_draws_random_carries_as_flax_does():
    with pytest.warns(UserWarning, match="carry_init"):
        cell = nnx_cell(carry_init=nnx.initializers.normal(1.0))

    def run(rnn_type):
        rnn, rngs = rnn_type(cell, rngs=nnx.Rngs(1)), nnx.Rngs(2)
        return rnn(X), rnn(X), rnn(X, rngs=rngs), rnn(X, rngs=rngs.carry), rngs.carry.count[...]

    assert_same(run(jaxops.nnx.RNN), run(nnx.RNN))


def test_explain_takes_an_nnx_model_itself_and_leaves_it_alone():
    model = nnx.Sequential(jaxops.nnx.RNN(nnx_cell()), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    assert [choice.op for choice in jaxops.explain(model, X)] == ["recurrent"]
    assert jax.tree.leaves(nnx.state(model, nnx.RngCount)) == [0, 0]


def test_a_transform_may_close_over_an_nnx_module_unless_its_carry_is_random():
    rnn = jaxops.nnx.RNN(nnx_cell())
    assert_same(jax.jit(lambda x: rnn(x))(X), nnx.RNN(rnn.cell)(X))
    with pytest.warns(UserWarning, match="carry_init"):
        random = jaxops.nnx.RNN(nnx_cell(carry_init=nnx.initializers.normal(1.0)))
    with pytest.raises(TraceContextError):
        jax.jit(lambda x: random(x))(X)


@pytest.mark.parametrize("init_key", [None, jax.random.key(1)], ids=["default", "given"])
def test_linen_draws_random_carries_as_flax_does(init_key):
    params, theirs, ours = modules("linen.LSTMCell", carry_init=nn.initializers.normal(1.0))
    assert_same(ours(params, X, init_key=init_key), theirs(params, X, init_key=init_key))


@pytest.mark.parametrize("cell_type", [nnx.LSTMCell, nnx.OptimizedLSTMCell])
def test_nnx_checkpoints_load_in_both_directions(cell_type):
    for saver, loader in itertools.permutations([nnx.RNN, jaxops.nnx.RNN]):
        saved = saver(cell_type(FEATURES, HIDDEN, rngs=nnx.Rngs(1)))
        graph, state = nnx.split(nnx.eval_shape(lambda rnn=loader: rnn(nnx_cell(cell_type))))
        assert jax.tree.structure(state) == jax.tree.structure(nnx.state(saved))
        nnx.replace_by_pure_dict(state, nnx.to_pure_dict(nnx.state(saved)))
        assert_same(nnx.merge(graph, state)(X), saved(X))


@pytest.mark.parametrize("cell_type", [nn.LSTMCell, nn.OptimizedLSTMCell])
@pytest.mark.version_independent(except_for="Optimized")
def test_linen_models_initialise_and_load_as_with_flax(cell_type):
    class Model(nn.Module):
        rnn: type

        @nn.compact
        def __call__(self, x):
            boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
            shared = self.rnn(cell_type(FEATURES, kernel_init=boxed))
            x = shared(shared(x))
            return nn.Dense(2)(nn.remat(self.rnn)(cell_type(HIDDEN))(x))

    theirs, ours = Model(nn.RNN), Model(jaxops.linen.RNN)
    saved, fresh = (model.init(jax.random.key(1), X) for model in (theirs, ours))
    assert_same(fresh, saved, 1e-6)
    blank = jax.tree.map(jnp.zeros_like, fresh)
    loaded = serialization.from_bytes(blank, serialization.to_bytes(saved))
    assert_same(ours.apply(loaded, X), theirs.apply(saved, X))
