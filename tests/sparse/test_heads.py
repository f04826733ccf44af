"""`vmap` over heads that share a pattern: its values, and that the pattern is not copied."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from tests.support.programs import quick_jit
from tests.support.sparse import assert_close, make_case, normal

pytestmark = pytest.mark.optimize(False)

HEADS = 3


def attend(s, q, k, v, implementation=None):
    options = {"implementation": implementation}
    scores = jaxops.softmax(jaxops.sampled_matmul(q, k.T, s, **options) / 2, **options)
    return jaxops.sparse_matmul(scores, v, **options)


def with_gradients(function):
    def run(s, *qkv):
        out, pullback = jax.vjp(functools.partial(function, s), *qkv)
        return out, pullback(jnp.sin(out))

    return run


def mapped(function, axes):
    """`jax.vmap`, as a loop that no batching rule takes part in."""

    def take(i, tree, axis):
        return tree if axis is None else jax.tree.map(lambda x: jnp.take(x, i, axis), tree)

    def run(*args):
        return jax.lax.map(lambda i: function(*map(take, [i] * 4, args, axes)), jnp.arange(HEADS))

    return run


def operands(shape, *levels):
    """A matrix, q, k and v for these `in_axes`, outermost first."""
    cases = [make_case(seed, shape).csr() for seed in range(HEADS)]
    is_stack = any(axes[0] is not None for axes in levels)
    shapes = [[shape[0], 2], [shape[1], 2], [shape[1], 4]]
    for axes in reversed(levels):
        for sizes, axis in zip(shapes, axes[1:], strict=True):
            if axis is not None:
                sizes.insert(axis, HEADS)
    s = jax.tree.map(lambda *xs: np.stack(xs), *cases) if is_stack else cases[0]
    return s, *normal(0, *shapes)


def nested(vmap, levels, function=attend):
    return functools.reduce(vmap, reversed(levels), function)


OWN, ONE_KEY, GRAPHS = (None, 0, 1, 0), (None, 0, None, None), (0, 0, 0, 0)
TALL, WIDE = (7, 5), (5, 7)  # Keys that the heads share count as a table if the matrix is wide.
PROGRAMS = {
    "heads": (WIDE, OWN),
    "shared keys": (TALL, ONE_KEY),
    "a shared table": (WIDE, ONE_KEY),
    "shared queries": (WIDE, (None, None, 0, 0)),
    "groups of heads": (TALL, OWN, ONE_KEY),
    "graphs of heads": (WIDE, GRAPHS, OWN),
    "heads of graphs": (WIDE, OWN, GRAPHS),
    "graphs that share the heads' tables": (WIDE, (0, 0, None, None), OWN),
    "three levels": (WIDE, OWN, GRAPHS, OWN),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.version_independent(except_for="graphs of heads")
def test_it_equals_a_loop(name, simd):
    shape, *levels = PROGRAMS[name]
    args = operands(shape, *levels)
    runs = (quick_jit(with_gradients(nested(vmap, levels))) for vmap in (jax.vmap, mapped))
    jax.tree.map(assert_close, *(run(*args) for run in runs))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.version_independent(except_for="float32")
def test_a_csc_with_a_gradient_for_each_head(dtype, implementation):
    s, q, k, v = operands((6, 6), OWN)
    args = s.T, *(x.astype(dtype) for x in (q, k, v))
    head = with_gradients(functools.partial(attend, implementation=implementation))
    found, expected = (quick_jit(vmap(head, OWN))(*args) for vmap in (jax.vmap, mapped))
    jax.tree.map(lambda x, y: assert_close(x, np.asarray(y, float)), found, expected)


@pytest.mark.version_independent
def test_second_derivatives(simd):
    s, q, k, v = operands(WIDE, OWN)

    def hessian(vmap):
        return quick_jit(jax.hessian(lambda k: (vmap(attend, OWN)(s, q, k, v) ** 2).sum()))(k)

    assert_close(hessian(jax.vmap), hessian(mapped))


@pytest.mark.parametrize("levels", [[OWN], [GRAPHS, OWN]], ids=["one graph", "several"])
@pytest.mark.optimize(True)
def test_the_heads_are_one_call_and_the_pattern_is_not_copied(levels, simd):
    args = operands(WIDE, *levels)
    text = jax.jit(with_gradients(nested(jax.vmap, levels))).lower(*args).compile().as_text()
    integers = {np.prod([*map(int, x.split(","))]) for x in re.findall(r"s32\[([\d,]+)\]", text)}
    assert max(integers) == args[0].indices.size
    assert " while(" not in text
    assert text.count('custom_call_target="jaxops_sparse') == 8


def test_examples_that_share_a_table_build_one_gradient_of_it(simd):
    levels = ONE_KEY, OWN
    run = jax.jit(with_gradients(nested(jax.vmap, levels)))
    text = run.lower(*operands((5, 1009), *levels)).as_text()
    floats = {np.prod([*map(int, x.split("x"))]) for x in re.findall(r"<([\dx]+)xf32>", text)}
    assert max(floats) == HEADS * 1009 * 4


def test_no_heads(implementation):
    s, q, k, v = operands(WIDE, OWN)
    run = jax.vmap(with_gradients(functools.partial(attend, implementation=implementation)), OWN)
    assert quick_jit(run)(s, q[:0], k[:, :0], v[:0])[0].shape == (0, 5, 4)


def test_very_many_heads_on_xla_build_no_array_of_entries_times_width():
    s, x = make_case(0, (4, 4), 500).csr(), jax.ShapeDtypeStruct((1000, 4, 16), "float32")
    run = jax.vmap(functools.partial(attend, s, implementation="xla"))
    text = jax.jit(run).lower(x, x, x).as_text()
    floats = {np.prod([*map(int, x.split("x"))]) for x in re.findall(r"<([\dx]+)xf32>", text)}
    assert max(floats) == 1000 * 500


@pytest.mark.parametrize("heads", ["_", "h"])
def test_an_export_has_no_kernel(heads, simd):
    args, run = operands(WIDE, OWN), jax.jit(with_gradients(jax.vmap(attend, OWN)))
    sizes = None, f"{heads}, ...", f"_, {heads}, _", f"{heads}, ..."
    exported = jax.export.export(run)(*jax.export.symbolic_args_specs(args, sizes))
    assert "jaxops_sparse" not in exported.mlir_module()
    jax.tree.map(assert_close, quick_jit(exported.call)(*args), quick_jit(run)(*args))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "shard_map"], ids=str)
def test_heads_on_several_devices(kind, simd):
    axes, specs = (None, 0, 0, 0), (jax.P(), *[jax.P("heads")] * 3)
    args, run = operands(WIDE, axes), jax.vmap(attend, axes)
    expected = quick_jit(with_gradients(run))(*args)
    axis_type = AxisType.Auto if kind == "shard_map" else kind
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:HEADS], ("heads",), axis_types=(axis_type,))
    if kind == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=specs[1])
    with jax.set_mesh(mesh):
        found = quick_jit(with_gradients(run))(*jax.device_put(args, specs))
    jax.tree.map(assert_close, found, expected)
