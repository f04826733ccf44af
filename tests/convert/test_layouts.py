"""Round trips, and the layouts that need no other framework. tests/integration has those."""

import doctest
import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxops
from jaxops import convert
from tests.convert.stacks import (
    BATCH,
    FEATURES,
    HIDDEN,
    X,
    outputs,
    random_grus,
    random_layers,
    zeroed,
)
from tests.flax_modules.pairs import CELLS
from tests.support.cases import assert_close, assert_identical
from tests.test_package import MODULES, ROOT, imports

pytestmark = pytest.mark.optimize(False)

ROUND_TRIPS = {
    "torch": lambda layers: convert.from_torch(convert.to_torch(layers, "a.b_"), "a.b_"),
    "torch cell": lambda layers: convert.from_torch(convert.to_torch(layers, cell=True)),
    "keras": lambda layers: convert.from_keras(convert.to_keras(layers)),
    "onnx": lambda layers: convert.from_onnx(*convert.to_onnx(layers)),
    "block": lambda layers: convert.from_block(*convert.to_block(layers)),
    "flax": lambda layers: convert.from_flax(convert.to_flax(layers)),
}


def assert_same_layers(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(actual))
    assert_identical(actual, expected)


@pytest.mark.parametrize(
    ("layout", "directions", "options"),
    [
        *((layout, [1], {}) for layout in ROUND_TRIPS),
        *((layout, [2], {}) for layout in ("torch", "keras", "onnx", "flax")),
        ("torch", [1] * 11, {}),  # As strings, _l10 comes before _l2.
        ("torch", [2, 2], {}),
        ("keras", [2, 1], {}),
        ("keras", [1, 1], {"dtype": jnp.bfloat16}),
        ("keras", [2, 2], {"dtype": jnp.float16}),
        ("onnx", [2], {"peephole": True}),
        ("block", [1], {"peephole": True}),
    ],
)
@pytest.mark.version_independent
def test_a_round_trip_is_exact(layout, directions, options):
    layers = random_layers(*directions, **options)
    assert_same_layers(ROUND_TRIPS[layout](layers), layers)


@pytest.mark.parametrize(
    ("layout", "directions", "options"),
    [
        ("torch", [2, 2], {}),
        ("torch cell", [1], {}),
        ("flax", [2], {}),
        ("keras", [2, 1], {"dtype": jnp.bfloat16}),
        ("keras", [2, 1], {"reset_after": False}),
        ("onnx", [2], {"dtype": jnp.float16}),
        ("onnx", [2], {"reset_after": False}),
    ],
)
@pytest.mark.version_independent
def test_a_round_trip_of_a_gru_is_exact(layout, directions, options):
    layers = random_grus(*directions, **options)
    if layout == "onnx":
        form = {"reset_after": options.get("reset_after", True)}
        assert_same_layers(convert.from_onnx(*convert.to_onnx(layers, **form), **form), layers)
    else:
        assert_same_layers(ROUND_TRIPS[layout](layers), layers)


@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.version_independent
def test_a_keras_kernel_of_two_rows_is_not_taken_for_a_bias(use_bias, reset_after):
    layers = random_grus(2, 1, in_features=2, reset_after=reset_after)
    layers = layers if use_bias else zeroed(layers, "bias", "recurrent_bias")
    arrays = convert.to_keras(layers, use_bias=use_bias)
    assert_same_layers(convert.from_keras(arrays, reset_after=reset_after), layers)


@pytest.mark.version_independent
def test_absent_biases_are_zeros():
    layers = zeroed(random_layers(2, 2), "bias")
    state_dict, arrays = (
        convert.to_torch(layers, bias=False),
        convert.to_keras(layers, use_bias=False),
    )
    assert len(state_dict) == len(arrays) == 8
    assert_same_layers(convert.from_torch(state_dict), layers)
    assert_same_layers(convert.from_keras(arrays), layers)
    assert_same_layers(convert.from_onnx(*convert.to_onnx(layers[:1])[:2]), layers[:1])


@pytest.mark.parametrize("directions", [[2], [1, 1], [1, 2], [1, 1, 1]])
@pytest.mark.version_independent
def test_keras_lists_by_layer_settle_what_shapes_cannot(directions):
    layers = random_layers(*directions, in_features=HIDDEN)
    with pytest.raises(ValueError, match=r"5 -> 5, .* directions of one layer or two layers"):
        convert.from_keras(convert.to_keras(layers))
    by_layer = [convert.to_keras([layer]) for layer in layers]
    assert_same_layers(convert.from_keras([[], *by_layer]), layers)


def test_onnx_gets_zeros_for_a_direction_without_peepholes():
    ((forward, backward),) = random_layers(2, peephole=True)
    actual = ROUND_TRIPS["onnx"]([(forward._replace(peephole=None), backward)])
    zeros = np.zeros_like(forward.peephole)
    assert_same_layers(actual, ((forward._replace(peephole=zeros), backward),))


def test_the_block_layout_runs_in_the_block_form():
    layers, zeros = random_layers(1, peephole=True), np.zeros((BATCH, HIDDEN), np.float32)
    w, b, peephole = convert.to_block(layers)
    block = jaxops.lstm_block_time_loop(X, zeros, zeros, w, b, peephole=peephole, data_format="NTS")
    assert_close(outputs(layers), block.y)


@pytest.mark.parametrize("cell", [*CELLS, "linen.GRUCell", "nnx.GRUCell"])
@pytest.mark.parametrize("directions", [1, 2])
def test_flax_computes_the_same_and_gives_the_weights_back(cell, directions):
    api, name = cell.split(".")
    layers = (random_grus if name == "GRUCell" else random_layers)(directions)
    if cell == "nnx.GRUCell":
        layers = zeroed(layers, "recurrent_bias")
    params = convert.to_flax(layers, cell)
    if directions == 1:
        params = {"cell": params}
    if api == "linen":
        rnns = [nn.RNN(getattr(nn, name)(HIDDEN)) for _ in range(directions)]
        model = nn.Bidirectional(*rnns) if directions == 2 else rnns[0]
        state = jax.eval_shape(model.init, jax.random.key(0), X)
        assert jax.tree.structure(state["params"]) == jax.tree.structure(params)
        state = {"params": params}
        expected = jax.jit(model.apply)(state, X)
    else:
        zeros = dict.fromkeys(["kernel_init", "recurrent_kernel_init"], nnx.initializers.zeros)
        rnns = [
            nnx.RNN(getattr(nnx, name)(FEATURES, HIDDEN, **zeros, rngs=nnx.Rngs(0)))
            for _ in range(directions)
        ]
        model = nnx.Bidirectional(*rnns) if directions == 2 else rnns[0]
        nnx.update(model, params)
        state = nnx.state(model)
        expected = nnx.jit(type(model).__call__)(model, X)
        assert_same_layers(convert.from_flax(nnx.to_pure_dict(state)), layers)
    assert_close(outputs(layers), expected)
    assert_same_layers(convert.from_flax(state), layers)


@pytest.mark.parametrize(
    "box", [lambda a: nn.Partitioned(a, (None,) * a.ndim), lambda a: {"value": a}, np.asarray]
)
def test_flax_parameters_may_be_frozen_and_boxed(box):
    layers = random_layers(1)
    params = nn.FrozenDict(jax.tree.map(box, convert.to_flax(layers)))
    assert_same_layers(convert.from_flax(params), layers)


def test_gradients_reach_the_other_frameworks_arrays():
    layers = random_layers(1)
    state_dict = convert.to_torch(layers)
    actual = jax.jit(jax.grad(lambda s: outputs(convert.from_torch(s)).var()))(state_dict)
    expected = convert.to_torch(jax.jit(jax.grad(lambda w: outputs(w).var()))(layers))
    assert_close(actual, expected | {"bias_hh_l0": expected["bias_ih_l0"]})


@pytest.mark.parametrize("name", [name for name in convert.__all__ if name.islower()])
@pytest.mark.version_independent
def test_docstring_example(name):
    function = getattr(convert, name)
    assert inspect.isfunction(function)
    names = {"jax": jax, "jnp": jnp, "jaxops": jaxops}
    (test,) = doctest.DocTestFinder().find(function, globs=names)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(test)
    assert attempted
    assert not failed


def test_no_other_framework_is_imported():
    modules = [name for name in MODULES if name.startswith(convert.__name__)]
    packages = {name.split(".")[0] for module in modules for name in imports(module)}
    assert packages - sys.stdlib_module_names == {"jax", "jaxops", "numpy", "onnx"}


@pytest.mark.version_independent
def test_only_from_onnx_model_needs_onnx():
    program = (
        "import sys\n"
        "sys.modules['onnx'] = None\n"
        "from jaxops import convert\n"
        "convert.from_onnx_model('model.onnx')\n"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)
    assert b"Error: from_onnx_model needs the onnx package: pip install onnx" in result.stderr
