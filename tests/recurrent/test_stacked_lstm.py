"""`stacked_lstm`: how layers and directions join, its dropout, its transforms and its errors."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxops
from tests.support import oracle, transforms
from tests.support.cases import (
    EVERYTHING,
    TOLERANCES,
    assert_close,
    assert_identical,
    make_case,
    make_stack,
)
from tests.support.programs import BOTH_PASSES, QUICK, compilations, saved_numbers, simd_passes

pytestmark = [pytest.mark.optimize(False), pytest.mark.usefixtures("cpu")]

LAYERS, CARRIES = make_stack([(4, 4), (2,)])
X = make_case().x
KEY = jax.random.key(0)


def expected_vjp(layers, x, carries, cotangents, reverse=False, **options):
    """The oracle's results, and its gradients of `(layers, x, carries)`, one layer at a time."""
    last, pullbacks = [], []
    for layer, row in zip(layers, carries, strict=True):
        runs = [
            oracle.lstm_vjp(weights, x, initial_carry=carry, reverse=backwards, **options)
            for weights, carry, backwards in zip(layer, row, [reverse, not reverse], strict=False)
        ]
        last.append([carry for (carry, _), _ in runs])
        pullbacks.append([(pullback, ys.shape[-1]) for (_, ys), pullback in runs])
        x = np.concatenate([ys for (_, ys), _ in runs], axis=-1)

    (d_last, d_x), d_layers, d_carries = cotangents, [], []
    for row, d_row in zip(pullbacks[::-1], d_last[::-1], strict=True):
        parts = np.split(d_x, [row[0][1]], axis=-1)
        grads = [pull((d, d_ys)) for (pull, _), d, d_ys in zip(row, d_row, parts, strict=False)]
        d_weights, d_xs, d_carry = zip(*grads, strict=True)
        d_layers, d_x, d_carries = [d_weights, *d_layers], sum(d_xs), [d_carry, *d_carries]
    return (last, x), (d_layers, d_x, d_carries)


@pytest.mark.parametrize(
    ("sizes", "reverse", "time_major"),
    [([(4, 2), (7,)], False, False), ([(2,), (4, 7)], True, True)],
)
@pytest.mark.version_independent
def test_matches_the_oracle_with_every_option(sizes, reverse, time_major, implementation):
    case = make_case(**EVERYTHING, gate_fn="tanh", activation_fn="sigmoid")
    layers, carries = make_stack(sizes, peephole=True)
    d_ys = np.random.default_rng(1).normal(size=(*case.x.shape[:2], sum(sizes[-1])))
    d_ys[~case.real_steps()] = np.nan
    cotangents = make_stack(sizes, seed=10)[1], d_ys.astype(np.float32)

    def lay_out(a):
        return a.swapaxes(0, 1) if time_major and a.ndim > 1 else a

    def function(layers, x, carries):
        carries, ys = jaxops.stacked_lstm(
            layers,
            lay_out(x),
            initial_carry=carries,
            reverse=reverse,
            time_major=time_major,
            implementation=implementation,
            **jax.tree.map(lay_out, case.flags),
            **case.options,
        )
        return carries, lay_out(ys)

    @jax.jit
    def both(*args):
        results, pullback = jax.vjp(function, *args)
        return results, pullback(cotangents)

    args = layers, case.x, carries
    expected = expected_vjp(*args, cotangents, reverse, **case.flags, **case.options)
    assert_close(both(*args), expected)
    assert [choice.implementation for choice in jaxops.explain(both, *args)] == [implementation] * 3


def test_precision_reaches_every_direction():
    options = {"precision": "highest", "implementation": "xla"}
    text = str(jax.make_jaxpr(lambda: jaxops.stacked_lstm(LAYERS, X, **options))())
    assert "HIGHEST" in text
    assert "precision=None" not in text


def test_checkpointing_reaches_every_direction():
    """The directions' inputs are 3 + 3 + 8 numbers a step. The smallest one's gates are 10 more."""
    steps, batch = 240, 5
    run = functools.partial(jaxops.stacked_lstm, checkpoint_every=24)
    saved = saved_numbers(run, LAYERS, np.zeros((batch, steps, 3), np.float32))
    assert saved < 17 * steps * batch


@pytest.mark.version_independent
def test_segments_run_as_if_alone():
    resets = np.broadcast_to(np.arange(6) == 3, X.shape[:2])
    run = jax.jit(lambda x, resets=None: jaxops.stacked_lstm(LAYERS, x, resets=resets)[1])
    assert_close(run(X, resets), np.concatenate([run(X[:, :3]), run(X[:, 3:])], axis=1))


@pytest.mark.parametrize("has_initial_carry", [False, True])
@pytest.mark.version_independent
def test_reset_carry_matches_a_plain_loop(has_initial_carry, implementation):
    resets = np.random.default_rng(0).random(X.shape[:2]) < 0.3
    (forward, _), top = jax.tree.map(lambda a: a[0], make_stack([(4, 4), (2,)], seed=5)[1])
    fresh, carries = [(forward, None), top], CARRIES if has_initial_carry else None

    def direction(weights, x, carry, fresh, reverse):
        fresh = fresh or (jnp.zeros(len(weights.recurrent_kernel)),) * 2
        carry = carry or [lax.broadcast(leaf, x.shape[:1]) for leaf in fresh]
        # Going backwards, a segment starts on the step before a reset.
        starts = np.pad(resets[:, 1:], [(0, 0), (0, 1)]) if reverse else resets

        def step(carry, here):
            x, start = here
            c, h = (jnp.where(start[:, None], a, b) for a, b in zip(fresh, carry, strict=True))
            gates = x @ weights.kernel + h @ weights.recurrent_kernel + weights.bias
            i, f, g, o = jnp.split(gates, 4, axis=1)
            c = lax.logistic(f) * c + lax.logistic(i) * jnp.tanh(g)
            h = lax.logistic(o) * jnp.tanh(c)
            return (c, h), h

        last, ys = lax.scan(step, tuple(carry), (x.swapaxes(0, 1), starts.T), reverse=reverse)
        return last, ys.swapaxes(0, 1)

    def plain(fresh):
        x, last = X, []
        for n, layer in enumerate(LAYERS):
            runs = [
                direction(weights, x, carries and carries[n][d], fresh[n][d], d == 1)
                for d, weights in enumerate(layer)
            ]
            last.append([carry for carry, _ in runs])
            x = jnp.concatenate([ys for _, ys in runs], axis=-1)
        return last, x

    def ours(fresh):
        options = {"initial_carry": carries, "resets": resets, "implementation": implementation}
        return jaxops.stacked_lstm(LAYERS, X, reset_carry=fresh, **options)

    def both(function):
        results, pullback = jax.vjp(function, fresh)
        return results, pullback(jax.tree.map(jnp.cos, results))

    assert_close(jax.jit(lambda: both(ours))(), jax.jit(lambda: both(plain))())


def test_reset_carry_is_nested_like_the_layers_and_has_no_batch_axes():
    with pytest.raises(ValueError, match=r"reset_carry\[0\]\[0\]\.c must have shape \(4,\)"):
        jaxops.stacked_lstm(LAYERS, X, reset_carry=CARRIES)
    with pytest.raises(ValueError, match=r"as in reset_carry\[layer\]\[direction\]: 2 in all"):
        jaxops.stacked_lstm(LAYERS, X, reset_carry=[None])


@pytest.mark.parametrize(("outer", "inner"), [(list, list), (list, tuple), (tuple, list)])
def test_carries_keep_their_nesting_as_scan_demands(outer, inner):
    def structure(layers, carries=None):
        run = functools.partial(jaxops.stacked_lstm, x=X)
        return jax.tree.structure(jax.eval_shape(run, layers, initial_carry=carries)[0])

    carries = outer(map(inner, CARRIES))
    assert structure(outer(map(inner, LAYERS))) == jax.tree.structure(carries)
    assert structure(LAYERS, carries) == jax.tree.structure(carries)


@pytest.mark.version_independent
def test_streaming_in_a_scan_equals_one_call():
    layers, carries = make_stack([(4,), (2,)])

    @jax.jit
    def both(x):
        def step(carries, chunk):
            return jaxops.stacked_lstm(layers, chunk, initial_carry=carries, time_major=True)

        last, ys = lax.scan(step, carries, x.reshape(3, 2, *x.shape[1:]))
        return (last, lax.collapse(ys, 0, 2)), step(carries, x)

    assert_close(*both(X.swapaxes(0, 1)))


@pytest.mark.version_independent
def test_a_carry_of_none_is_zeros():
    zeros = jax.tree.map(np.zeros_like, CARRIES)
    run = functools.partial(jaxops.stacked_lstm, LAYERS, X)
    assert_identical(
        run(initial_carry=[(None, CARRIES[0][1]), None]),
        run(initial_carry=[(zeros[0][0], CARRIES[0][1]), zeros[1]]),
    )


@pytest.mark.parametrize("shape", [(6,), (2, 5, 6), (0, 6), (5, 0)])
def test_any_batch_axes_and_empty_ones(shape):
    run = functools.partial(jaxops.stacked_lstm, LAYERS, dropout=0.5, key=KEY)
    carries, ys = jax.eval_shape(run, np.zeros((*shape, 3), np.float32))
    assert ys.shape == (*shape, 2)
    assert [carry.c.shape for carry in carries[0]] == [(*shape[:-1], 4)] * 2


def mirror(width, dtype):
    """A layer that outputs its input: with linear gates, i and o are 1, f is 0 and g is x."""
    kernel, bias = np.kron([0, 0, 1, 0], np.eye(width)), np.repeat([1, 0, 0, 1], width)
    return (jaxops.LSTMWeights(*(a.astype(dtype) for a in (kernel, 0 * kernel, bias))),)


def through_mirrors(count, x, key, dropout):
    layers = [mirror(x.shape[-1], x.dtype)] * count
    options = {"gate_fn": "linear", "activation_fn": "linear"}
    return jaxops.stacked_lstm(layers, x, dropout=dropout, key=key, **options)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.filterwarnings("ignore:dropout=0.25 does nothing in a stack of one layer")
@pytest.mark.version_independent
def test_dropout_comes_between_layers_with_a_new_mask_for_each(count):
    carries, ys = jax.device_get(through_mirrors(count, np.ones((40, 50, 8), "f4"), KEY, 0.25))
    kept = 0.75 ** (count - 1)
    assert_close(ys, (ys != 0) / kept)
    assert (ys != 0).mean() == pytest.approx(kept, abs=0.015)
    assert (carries[0][0].h == 1).all()
    for axis in range(3):  # Neighbours are kept together no more often than by chance.
        assert (ys * np.roll(ys, 1, axis) != 0).mean() == pytest.approx(kept**2, abs=0.015)


@pytest.mark.parametrize("dropout", [0.25, 1])
@pytest.mark.version_independent
def test_the_gradient_has_the_same_mask(dropout):
    x = np.ones((40, 50, 8), np.float32)
    ys, pullback = jax.vjp(lambda x: through_mirrors(2, x, KEY, dropout)[1], x)
    assert_close(pullback(x), ys)
    assert bool(ys.any()) == (dropout < 1)


def test_the_key_decides_the_mask_and_a_second_call_compiles_nothing():
    run = functools.partial(jaxops.stacked_lstm, LAYERS, X, dropout=0.5)
    first, other_key = run(key=KEY)[1], jax.random.key(1)
    with compilations() as events:
        again, other = run(key=KEY)[1], run(key=other_key)[1]
    assert not events
    assert_identical(again, first)
    assert_identical(run(key=jax.random.PRNGKey(0))[1], first)
    assert not np.allclose(other, first)


@pytest.mark.version_independent
def test_16_bit_layers_keep_their_type_through_dropout():
    run = jax.jit(functools.partial(jaxops.stacked_lstm, dropout=0.1, key=KEY))
    carries, ys = run(*jax.tree.map(lambda a: a.astype(jnp.bfloat16), (LAYERS, X)))
    assert (ys.dtype, *(a.dtype for a in carries[1][0])) == (jnp.bfloat16, "f4", jnp.bfloat16)
    assert_close(ys, run(LAYERS, X)[1], TOLERANCES["bfloat16"])


def plain_stack(layers, batch):
    """Both directions, then one, in plain JAX. It goes backwards by flipping each row."""
    (forward, backward), (top,) = layers
    time = jnp.arange(batch.x.shape[1])
    order = jnp.where(time < batch.lengths[:, None], batch.lengths[:, None] - 1 - time, time)

    def flip(x):
        return jnp.take_along_axis(x, order[..., None], axis=1)

    def run(weights, carry, x):
        return transforms.plain_lstm(weights, transforms.Batch(carry, x, batch.lengths))

    first, ys = run(forward, batch.carry[0][0], batch.x)
    second, flipped = run(backward, batch.carry[0][1], flip(batch.x))
    third, ys = run(top, batch.carry[1][0], jnp.concatenate([ys, flip(flipped)], axis=-1))
    return ((first, second), (third,)), ys


@pytest.mark.parametrize(
    "name", ["vmap of grad, over weights", "grad of vmap, over data", "grad of shard_map", "jvp"]
)
@pytest.mark.version_independent(except_for="shard_map")
def test_transform(name, simd):
    """Each direction is a call of `lstm`, whose own tests have the whole matrix."""

    def stack(layers, batch):
        options = {"initial_carry": batch.carry, "seq_lengths": batch.lengths}
        return jaxops.stacked_lstm(layers, batch.x, **options)

    layers, carries = make_stack([(5, 5), (5,)], batch=4, in_features=2)
    args = layers, transforms.example()[1]._replace(carry=carries)
    compiled = transforms.transformed(name, stack).lower(*args).compile(QUICK)
    assert_close(compiled(*args), transforms.transformed(name, plain_stack)(*args))
    assert name == "jvp" or simd_passes(compiled.as_text()) == BOTH_PASSES


def training_step(layers, x, lengths, key):
    def loss(layers):
        options = {"seq_lengths": lengths, "dropout": 0.3, "key": key}
        return jnp.sum(jaxops.stacked_lstm(layers, x, **options)[1] ** 2)

    return jax.value_and_grad(loss)(layers)


@pytest.mark.parametrize(
    ("axis_type", "ambient"),
    [(AxisType.Auto, True), (AxisType.Explicit, True), (AxisType.Explicit, False)],
)
@pytest.mark.version_independent(except_for="Explicit-True")
def test_a_sharded_batch_has_the_same_dropout_and_gathers_nothing(axis_type, ambient, simd):
    case = make_case(batch=8, lengths=True)
    batch = case.x, case.flags["seq_lengths"]
    mesh = Mesh(jax.devices("cpu"), ("data",), axis_types=(axis_type,))
    layers, key = jax.device_put((LAYERS, KEY), NamedSharding(mesh, jax.P()))
    args = layers, *jax.device_put(batch, NamedSharding(mesh, jax.P("data"))), key
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        step = jax.jit(training_step).lower(*args).compile(QUICK)
        results = step(*args)
    assert_close(results, jax.jit(training_step)(LAYERS, *batch, KEY))
    assert simd_passes(step.as_text()) == BOTH_PASSES
    assert "all-gather" not in step.as_text()


def test_export_with_a_symbolic_batch_and_length():
    run = jax.jit(functools.partial(jaxops.stacked_lstm, LAYERS, dropout=0.5, key=KEY))
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 3"), jnp.float32)
    assert_close(jax.export.export(run)(x).call(X), run(X))


(FORWARD, BACKWARD), (TOP,) = LAYERS
BAD_CALLS = [
    ({"layers": FORWARD}, TypeError, r"layers must be a list such as .*got LSTMWeights"),
    ({"layers": []}, ValueError, "at least one layer"),
    ({"layers": [FORWARD, TOP]}, TypeError, r"layers\[0\] must be \(forward,\) or"),
    ({"layers": [(FORWARD,) * 3]}, ValueError, r"layers\[0\] must be .*got 3 items"),
    ({"layers": [(FORWARD, None)]}, TypeError, r"layers\[0\]\[1\] must be an LSTMWeights"),
    ({"layers": [(FORWARD._replace(bias=TOP.bias),)]}, ValueError, r"layers\[0\]\[0\].bias"),
    ({"layers": [(FORWARD, TOP)]}, ValueError, r"layers\[0\]\[1\].kernel must have shape \(3, 8\)"),
    ({"layers": [(FORWARD,), (TOP,)]}, ValueError, r"\(4, 8\) \(to take the outputs of layers\[0"),
    ({"x": X[..., :2]}, ValueError, r"x must have shape \(5, 6, 3\)"),
    ({"x": X[0, 0]}, ValueError, r"x must have shape \[\*batch, T, I\]"),
    ({"initial_carry": CARRIES[0][0]}, TypeError, "an item for each layer.*got LSTMCarry"),
    ({"initial_carry": CARRIES[:1]}, ValueError, "an item for each layer.*2 in all, got 1"),
    ({"initial_carry": CARRIES[::-1]}, ValueError, r"initial_carry\[0\] .* each direction"),
    ({"initial_carry": [None, CARRIES[0][:1]]}, ValueError, r"initial_carry\[1\]\[0\].c must"),
    ({"gate_fn": "hard_sigmoid"}, ValueError, "gate_fn must be one of .* pass a function"),
    ({"dropout": 0.5}, ValueError, "dropout=0.5 needs a key"),
    ({"dropout": 0.5, "key": 0}, TypeError, "key must be one key"),
    ({"dropout": -0.1, "key": KEY}, ValueError, "dropout must be between 0 and 1"),
    ({"dropout": 1.5, "key": KEY}, ValueError, "dropout must be between 0 and 1"),
    ({"dropout": True, "key": KEY}, TypeError, "dropout must be a Python number"),
    ({"reverse": 1}, TypeError, "reverse must be True or False"),
    ({"seq_lengths": [1, 2, 3, 4, 7]}, ValueError, "seq_lengths must be between 0 and 6"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_CALLS)
def test_bad_call(changes, error, message):
    with pytest.raises(error, match=message):
        jaxops.stacked_lstm(**{"layers": LAYERS, "x": X} | changes)
