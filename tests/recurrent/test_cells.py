"""Cells that people have, against themselves under `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops._cell.evaluate import AS_IN_LAX
from jaxops._cell.parts import take_apart
from jaxops._cell.trace import trace
from tests.support.cases import assert_close
from tests.support.cells import CELLS, EVERY_RULE, assert_matches_scan, case_of, named_case
from tests.support.matrix_cases import normal
from tests.support.programs import quick_jit, saved_numbers
from tests.support.random_cells import BY_INDEX, UNARY

B, T, I, H = 5, 6, 3, 4  # noqa: E741
X, STATE = normal(B, T, I), normal(B, H)
IDS = np.arange(B * T).reshape(B, T, 1) * 5 % 7
WEIGHTS = {"W": normal(I, H), "U": normal(H, H) / 2, "b": normal(H), "table": normal(7, H)}


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.version_independent(except_for="simd")
def test_a_named_cell_with_every_rule(name, implementation):
    reverse = list(CELLS).index(name) % 2 == 1
    assert_matches_scan(named_case(name, reverse=reverse, **EVERY_RULE), implementation)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"time_major": True, "resets": True},
        {"checkpoint_every": 4, "reverse": True, **EVERY_RULE},
        {"steps": 1, **EVERY_RULE},
    ],
    ids=["defaults", "time-major resets", "chunks", "one step"],
)
@pytest.mark.version_independent(except_for="simd")
def test_the_options_on_a_cell_with_two_products(options, implementation):
    assert_matches_scan(named_case("GRU, reset before", **options), implementation)


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.version_independent(except_for="simd")
def test_less_is_saved_than_by_scan_and_in_proportion_to_time(name, implementation):
    def saved(steps, loop):
        case = named_case(name, steps=steps, batch=8, hidden=16, in_features=16)
        return saved_numbers(functools.partial(loop, case), *case.floats)

    def scan(case, weights, carry, _, x):
        return lax.scan(jax.vmap(functools.partial(case.step, weights)), carry, x.swapaxes(0, 1))

    ours = [saved(n, lambda case, *a: case.run(implementation, *a)) for n in (32, 64, 96)]
    assert ours[2] - ours[1] == ours[1] - ours[0] < saved(64, scan) - saved(32, scan)


def _same(h):
    return h, h


def _sums(w, h, x):
    return x @ w["W"] + h @ w["U"] + w["b"]


def _heads(w, h, x):
    blocks = jnp.einsum("hi,hij->hj", h.reshape(2, 2), w["U"][:2].reshape(2, 2, 2))
    return _same(jnp.tanh(blocks.ravel() + x @ w["W"]))


def _pytrees(w, carry, x):
    h = jnp.tanh(_sums(w, carry["h"], x["a"]) * x["b"] + carry["total"])
    return {"h": h, "total": carry["total"] / 2 + h.mean()}, (h.reshape(2, 2), {"sign": h[0] > 0})


def _counts(w, carry, x):
    h = jnp.tanh(_sums(w, carry[0], x)) / (1 + carry[1])
    return (h, carry[1] + 1), (h, carry[1])


def _noisy(w, h, x):
    noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), x[1][0]), h.shape)
    return _same(jnp.tanh(_sums(w, h, x[0]) + noise))


def _rotation(w, z, x):
    z = z * jnp.exp(1j * w["b"]) + x @ w["W"]
    return z, jnp.abs(z)


@jax.custom_vjp
def _clip(a):
    return a


_clip.defvjp(lambda a: (a, None), lambda _, g: (g / (1 + jnp.abs(g).sum()),))


@jax.custom_vjp
def _quantize(a):
    return jnp.round(4 * a) / 4


_quantize.defvjp(lambda a: (_quantize(a), a), lambda a, g: (jnp.where(abs(a) < 0.6, g, 0),))


def _clipped_operand(w, h, x):
    return _same(jnp.tanh(_clip(jnp.concatenate([x, h])) @ jnp.vstack([w["W"], w["U"]])))


def _masked_softmax(w, h, x):
    return _same(jax.nn.softmax(_sums(w, h, x), where=np.arange(H) != 1))


def _updates(w, h, x):
    sums = jnp.tanh(_sums(w, h, x))
    h = jnp.roll(h, 1).at[-1].set(sums[0]).at[:2].add(sums[1::2])
    return h.reshape(2, 2).at[:, 1].multiply(0.5).ravel(), jnp.pad(h, (2, 1))


def _branches(w, h, x):
    a = _sums(w, h, x)
    a = jnp.select([a > 0.5, a > 0, a < -1], [a / 2, a * a, -a], 0.3) * (1 - 2 * (h > 0.2))
    a = lax.cond(a[0] > 0, lambda: jnp.sqrt(a[0] + 0.1) * a, lambda: a * w["b"])
    return _same(lax.cond(x[0] > 0, jnp.tanh, jnp.sin, a))


def _exact_gelu(w, h, x):
    return _same(jax.nn.gelu(_sums(w, h, x), approximate=False) + lax.erf(h))


# Name -> the step, and the carry and x where they are not the usual ones.
FUSED = {
    "no product": (lambda w, h, x: _same(jnp.tanh(h * w["b"] + x.sum())),),
    "no recurrent product": (lambda w, h, x: _same(0.5 * h + jnp.tanh(x @ w["W"])),),
    "no input": (lambda w, h, x: _same(jnp.tanh(h @ w["U"])),),
    "no output": (lambda w, h, x: (jnp.tanh(_sums(w, h, x)), None),),
    "the old carry and x as outputs": (lambda w, h, x: (jnp.tanh(_sums(w, h, x)), (h, x, 2.0)),),
    "an unchanged carry": (lambda w, h, x: (h, jnp.tanh(_sums(w, h, x))),),
    "matrices on the left": (lambda w, h, x: _same(jnp.tanh(w["U"] @ h + w["W"].T @ x)),),
    "a matrix used twice": (lambda w, h, x: _same(jnp.tanh(jnp.tanh(_sums(w, h, x)) @ w["U"])),),
    "computed weights": (
        lambda w, h, x: _same(jnp.tanh(h @ jnp.linalg.inv(w["U"] + 3 * np.eye(H)))),
    ),
    "a joined operand": (
        lambda w, h, x: _same(jnp.tanh(jnp.concatenate([x, h]) @ jnp.vstack([w["W"], w["U"]]))),
    ),
    "layers on the input": (lambda w, h, x: _same(jnp.tanh(h + jnp.sin(x @ w["W"]) @ w["U"])),),
    "a sort of the input": (lambda w, h, x: _same(jnp.tanh(h + jnp.sort(x @ w["W"]))),),
    "no derivative at zeros": (
        lambda w, h, x: _same(
            jnp.tanh(_sums(w, h, x / jnp.linalg.norm(x * w["b"][:I]))) / jnp.linalg.norm(x @ w["W"])
        ),
    ),
    "heads": (_heads,),
    "updates and strides": (_updates,),
    "branches": (_branches,),
    "an exact GELU": (_exact_gelu,),
    "two clipped uses": (lambda w, h, x: _same(jnp.tanh(_sums(w, _clip(h), x) + _clip(h))),),
    "a clipped, joined operand": (_clipped_operand,),
    "quantized weights": (lambda w, h, x: _same(jnp.tanh(x @ w["W"] + h @ _quantize(w["U"]))),),
    "a rule with a boolean operand": (_masked_softmax,),
    "a lookup of ids": (lambda w, h, x: _same(jnp.tanh(w["table"][x[0]] + h @ w["U"])), STATE, IDS),
    "noise keyed by the input": (_noisy, STATE, (X, IDS)),
    "pytrees": (_pytrees, {"h": STATE, "total": STATE[:, 0]}, {"a": X, "b": X[..., 0]}),
}
# Name -> what `explain` must name, and then as above.
UNFUSED = {
    "sort": ("sort", lambda w, h, x: _same(jnp.sort(_sums(w, h, x)) / 2)),
    "cumsum": (
        "cumsum",
        lambda w, h, x: _same(jnp.cumsum(_sums(w, h, x)) / jnp.linalg.norm(x) / 9),
    ),
    "a loop": (
        "scan",
        lambda w, h, x: _same(lax.fori_loop(0, 2, lambda _, h: jnp.tanh(_sums(w, h, x)), h)),
    ),
    "an array of indices": ("gather", lambda w, h, x: _same(jnp.tanh(h + x[0])[IDS[0, :H, 0] % H])),
    "a counter": ("int32", _counts, (STATE, np.arange(B, dtype=np.int32))),
    "complex numbers": ("complex64", _rotation, STATE.astype(np.complex64)),
}


def _unusual(step, carry=STATE, x=X):
    return case_of(step, WEIGHTS, carry, x, **EVERY_RULE)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.version_independent(except_for="simd")
def test_an_unusual_cell_is_fused(name, implementation):
    assert_matches_scan(_unusual(*FUSED[name]), implementation)


@pytest.mark.parametrize("name", UNFUSED)
@pytest.mark.parametrize(
    "options", [{}, {"reverse": True, "checkpoint_every": 4}], ids=["", "reversed chunks"]
)
def test_any_other_cell_runs_under_the_same_rules(name, options, cpu):
    obstacle, *args = UNFUSED[name]
    case = _unusual(*args)._replace(options=options)
    assert_matches_scan(case, None)
    choice = case.explain()
    assert choice.implementation == "xla"
    assert obstacle in choice.reason
    with pytest.raises(ValueError, match=obstacle):
        case.run("simd", *case.floats)


def _gradients(loop, step):
    def total(w):
        return loop(functools.partial(step, w), STATE, X)[1][0].sum()

    return quick_jit(jax.grad(total))(WEIGHTS)


def _scan(cell, carry, x):
    return jax.vmap(functools.partial(lax.scan, cell))(carry, x)


def test_every_elementwise_function_has_a_derivative_that_is_fused():
    binary = AS_IN_LAX[AS_IN_LAX.index("add") :]

    def obstacle(name):
        function = getattr(lax, name)
        cell, _, _ = trace(
            lambda h, x: function(h, x) if name in binary else function(h), *X[0, :2]
        )
        fused = take_apart(cell, 1).fused
        return fused if isinstance(fused, str) else None

    assert list(filter(None, map(obstacle, AS_IN_LAX))) == []


def test_an_update_by_a_function_is_not_taken_for_a_plain_one(cpu):
    def cell(h, x):
        return _same(jnp.tanh(_sums(WEIGHTS, h, x)).at[1].apply(jnp.cos))

    assert_close(jaxops.recurrent(cell, STATE, X), _scan(cell, STATE, X))


def test_a_cell_in_narrow_slices_runs_as_a_scan(cpu):
    def step(w, h, x):
        return _same(jnp.tanh(h[::-1] * w + x[0]))

    case = case_of(step, normal(40), normal(B, 40), X, **EVERY_RULE)
    assert "narrow slices" in case.explain().reason
    assert_matches_scan(case, None)


def test_a_weights_gradient_is_clipped_at_each_step(cpu):
    def step(w, h, x):
        return (h := jnp.tanh(_sums(jax.tree.map(_clip, w), h, x))), [h]

    assert_close(_gradients(jaxops.recurrent, step), _gradients(_scan, step))


def test_a_second_derivative_does_not_clip_again(cpu):
    def curvature(loop):
        def total(w):
            ys = loop(lambda h, x: (jnp.tanh(_sums(w, _clip(h), x)),) * 2, STATE, X)[1]
            return jnp.sum(ys**2)

        return quick_jit(jax.grad(lambda w: jax.grad(total)(w)["U"].sum()))(WEIGHTS)

    assert_close(curvature(jaxops.recurrent), curvature(_scan), 1e-4)


def _head(w, h):
    return jnp.log(h) @ w["table"].T


# Name -> (w, h, x, the old value) -> a value that is NaN or has no finite slope.
UNUSED = {
    "an infinite slope": lambda w, h, x, _: jnp.sqrt(h - h)[:1] * w["table"][:, 0],
    "a product's operand": lambda w, h, x, _: _head(w, h),
    "a shared matrix": lambda w, h, x, _: (jnp.log(h) @ w["U"])[:1] + jnp.zeros(7),
    "a matrix": lambda w, h, x, _: h @ jnp.log(w["table"].T - 9),
    "an input": lambda w, h, x, _: h[0] + jnp.sqrt(x[0] * w["table"][:, 0]),
    "a sum over the steps": lambda w, h, x, old: old + _head(w, h),
}


def _without_using(loop, unused, transform=jax.grad):
    """The value is a leaf of the carry and an output. Only the other leaves enter the loss."""

    def total(w):
        def step(carry, x):
            h = jnp.tanh(_sums(w, carry[0], x))
            return ((h, UNUSED[unused](w, h, x, carry[1])),) * 2

        last, ys = loop(step, (STATE, jnp.ones((B, 7))), X)
        return last[0].sum() + jnp.sum(ys[0] ** 2)

    return quick_jit(transform(total))(WEIGHTS)


def _assert_unused_is_ignored(loop, *args):
    expected = _without_using(_scan, *args)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))
    assert_close(_without_using(loop, *args), expected, 1e-4)


@pytest.mark.parametrize("unused", UNUSED)
@pytest.mark.version_independent(except_for="shared")
def test_an_unused_result_needs_no_derivative(unused, implementation):
    loop = functools.partial(jaxops.recurrent, implementation=implementation)
    _assert_unused_is_ignored(loop, unused)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda w: jnp.sum(jax.grad(f)(w)["U"] ** 2)),
        lambda f: jax.grad(lambda w: jax.vmap(f)(jax.tree.map(lambda a: a[None], w))[0]),
        lambda f: jax.grad(jax.checkpoint(f)),
    ],
    ids=["grad of grad", "vmap", "checkpoint"],
)
def test_an_unused_result_under_other_transforms(transform, cpu):
    _assert_unused_is_ignored(jaxops.recurrent, "a shared matrix", transform)


@pytest.mark.parametrize("where", ["output", "carry"])
@pytest.mark.parametrize("read", [lax.stop_gradient, lambda a: a > 1], ids=["stopped", "compared"])
def test_an_unused_result_whose_value_is_read(where, read, implementation):
    def gradient(loop):
        def total(w):
            def step(carry, x):
                h = jnp.tanh(_sums(w, carry[0], x))
                root = jnp.sqrt(jnp.maximum(h, 0) * 4)  # No finite slope where it is 0.
                if where == "output":
                    return (h, carry[1]), (h + read(root), root)
                return (h, root), (h + read(carry[1]), h)

            return jnp.sum(loop(step, (STATE, STATE), X)[1][0] ** 2)

        return quick_jit(jax.grad(total))(WEIGHTS)

    expected = gradient(_scan)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))
    ours = functools.partial(jaxops.recurrent, implementation=implementation)
    assert_close(gradient(ours), expected, 1e-4)


def test_an_unused_result_in_chunks(cpu):
    loop = functools.partial(jaxops.recurrent, checkpoint_every=4)
    _assert_unused_is_ignored(loop, "a shared matrix")


def test_a_second_derivative_in_chunks_skips_a_leaf_behind_stop_gradient(cpu):
    def curvature(loop):
        def total(w):
            def step(carry, x):
                h = jnp.tanh(_sums(w, carry[0], x)) + lax.stop_gradient(carry[1])
                return (h, jnp.sqrt(jnp.maximum(h, 0))), h

            return jnp.sum(loop(step, (STATE, STATE), X)[1] ** 2)

        return quick_jit(jax.grad(lambda w: jax.grad(total)(w)["U"].sum()))(WEIGHTS)

    expected = curvature(_scan)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))
    assert_close(curvature(functools.partial(jaxops.recurrent, checkpoint_every=3)), expected, 1e-4)


def test_an_unused_result_on_a_mesh(cpu):
    def loop(*args):
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("data",))):
            return jaxops.recurrent(*args)

    _assert_unused_is_ignored(loop, "a shared matrix")


def test_a_second_derivative_gives_no_tangent_to_a_leaf_that_is_fixed(implementation):
    def curvature(loop):
        def total(w):
            def step(carry, x):
                h = jnp.tanh(_sums(w, carry[0], x)) * jnp.sqrt(carry[1])
                return (h, carry[1] + 1), h

            return jnp.sum(loop(step, (STATE, jnp.zeros(B)), X)[1] ** 2)

        return quick_jit(jax.grad(lambda w: jax.grad(total)(w)["U"].sum()))(WEIGHTS)

    ours = functools.partial(jaxops.recurrent, implementation=implementation)
    assert_close(curvature(ours), curvature(_scan), 1e-4)


@pytest.mark.parametrize("carry_dtype", [jnp.bfloat16, jnp.float32])
def test_bfloat16_weights(carry_dtype, implementation):
    case = named_case("GRU", **EVERY_RULE)
    weights, *carries, x = case.floats
    weights, x = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (weights, x))
    floats = weights, *(a.astype(carry_dtype) for a in carries), x
    assert_matches_scan(case._replace(floats=floats), implementation, tolerance=4e-2)


def test_a_cell_built_from_lstm_cell(implementation):
    case = named_case("LSTM", **EVERY_RULE)

    def step(w, carry, x):
        new, h = jaxops.lstm_cell((w["W"], w["U"], w["b"]), carry, x, reset=x[0] > 1)
        return tuple(new), h

    assert_matches_scan(case._replace(step=step), implementation)


@pytest.mark.parametrize(
    ("activate", "by_index"),
    [
        (UNARY["over the maximum"], BY_INDEX["over the maximum"]),
        (
            lambda a: jnp.maximum(0.3 * a + 0.1, 0.9 * a - 0.2),
            lambda a: jnp.where(a < 0.5, 0.3 * a + 0.1, 0.9 * a - 0.2),
        ),
    ],
    ids=["along the features", "elementwise"],
)
def test_a_maximum_is_found_again_however_the_compiler_rounds(activate, by_index, implementation):
    def step(activate, _, h, x):
        return _same(activate(0.7 * (h + x)))

    case = case_of(functools.partial(step, activate), (), normal(7, 19), normal(7, 50, 19))
    case = case._replace(by_index=functools.partial(step, by_index))
    assert_matches_scan(case, implementation, jit=jax.jit)


def test_a_narrow_matrix_does_not_round_a_wide_ones_gradient(implementation):
    def step(w, h, x):
        return _same(jnp.tanh(h @ w[0] + jnp.dot(x, w[1], preferred_element_type=jnp.float32)))

    def gradient(run):
        return jax.grad(lambda w: 1e-8 * run(w, *case.floats[1:])[1].sum())(case.floats[0])[0]

    weights = WEIGHTS["U"], WEIGHTS["W"].astype(np.float16)
    case = case_of(step, weights, STATE, X.astype(np.float16))
    assert_close(gradient(functools.partial(case.run, implementation)), gradient(case.expected))
