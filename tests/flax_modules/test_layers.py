"""`BatchFC`, `Embed` and `PReLU`, in NNX and Linen."""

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
from tests.support.cases import assert_close, assert_identical
from tests.support.programs import quick_jit

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.optimize(False)]

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 3, 4)).astype(np.float32)
TABLE = RANDOM.normal(size=(7, 4)).astype(np.float32)
IDS = np.int32([[1, 6, 1], [0, -1, -1]])
KEY = functools.partial(jax.random.key, 0)


class Linen:
    """Either kind of module, as pure functions of a dictionary of parameters."""

    ours, flax = jaxops.linen, nn

    def __init__(self, cls, *sizes, **options):
        self.module = cls(*(sizes[-1:] if cls.__name__ == "BatchFC" else sizes), **options)

    def init(self, inputs):
        variables = self.module.init(KEY(), inputs)
        assert list(variables) == ["params"]
        return variables["params"]

    def apply(self, params, inputs, method="__call__", **options):
        return self.module.apply({"params": params}, inputs, method=method, **options)


class NNX:
    ours, flax = jaxops.nnx, nnx

    def __init__(self, cls, *sizes, **options):
        def build():
            rngs = {} if cls.__name__ == "PReLU" else {"rngs": nnx.Rngs(KEY())}
            return cls(*sizes, **options, **rngs)

        self.build = build

    def init(self, inputs):
        return nnx.to_pure_dict(nnx.state(self.build()))

    def apply(self, params, inputs, method="__call__", **options):
        graph, state = nnx.split(nnx.eval_shape(self.build))
        nnx.replace_by_pure_dict(state, params)
        return getattr(nnx.merge(graph, state), method)(inputs, **options)


@pytest.fixture(params=[Linen, NNX])
def api(request):
    return request.param


@pytest.mark.parametrize(
    ("name", "sizes", "options", "inputs", "shapes"),
    [
        ("BatchFC", (2, 4, 5), {}, X, {"kernel": (2, 4, 5), "bias": (2, 5)}),
        ("BatchFC", (3, 4, 5), {"slot_axis": 1, "use_bias": False}, X, {"kernel": (3, 4, 5)}),
        ("Embed", (7, 4), {}, IDS, {"embedding": (7, 4)}),
        ("PReLU", (), {}, X, {"negative_slope": ()}),
        ("PReLU", (), {"num_slopes": 2}, X, {"negative_slope": (2,)}),
    ],
)
def test_stored_parameters_and_types(api, name, sizes, options, inputs, shapes):
    """Checkpoints hold these names and shapes, so they can never change."""
    types = {"dtype": jnp.bfloat16, "param_dtype": jnp.float16}
    layer = api(getattr(api.ours, name), *sizes, **options, **types)
    params = jax.eval_shape(layer.init, inputs)
    assert {key: value.shape for key, value in params.items()} == shapes
    assert all(value.dtype == jnp.float16 for value in params.values())
    assert jax.eval_shape(layer.apply, params, inputs).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("name", "sizes", "inputs"), [("Embed", (7, 4), abs(IDS)), ("PReLU", (), X.astype("float16"))]
)
def test_flax_gives_the_same_parameters_and_results(api, name, sizes, inputs):
    ours, flax = (api(getattr(package, name), *sizes) for package in (api.ours, api.flax))

    @quick_jit
    def run(inputs):
        params = flax.init(inputs)
        results = [[layer.init(inputs), layer.apply(params, inputs)] for layer in (ours, flax)]
        if name == "Embed":
            for result, layer in zip(results, (ours, flax), strict=True):
                result.append(layer.apply(params, X, "attend"))
        return results

    found, expected = run(inputs)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert_identical(found, expected)


def test_batch_fc_scales_each_slot_by_its_own_fan_in(api):
    layer = api(api.ours.BatchFC, 16, 64, 32)
    params = quick_jit(layer.init)(np.zeros((16, 1, 64), np.float32))
    np.testing.assert_allclose(np.std(np.asarray(params["kernel"]), (1, 2)), 64**-0.5, rtol=0.06)
    assert not np.asarray(params["bias"]).any()


def test_batch_fc_passes_on_its_options(api):
    kernel, bias = (RANDOM.normal(size=shape).astype(np.float32) for shape in [(3, 4, 5), (3, 5)])
    inits = {"kernel_init": lambda *_: kernel, "bias_init": lambda *_: bias}
    layer = api(api.ours.BatchFC, 3, 4, 5, slot_axis=1, activation="tanh", **inits)
    y = quick_jit(lambda x: layer.apply(layer.init(x), x))(X)
    assert_close(y, np.tanh(np.einsum("nsi,sio->nso", X, kernel) + bias))


def test_embed_skips_padding_and_pools(api, implementation):
    layer = api(api.ours.Embed, 7, 4, implementation=implementation)

    def run(params):
        pooled = layer.apply(params, IDS, "bag", weights=X[..., 0], combiner="mean")
        return layer.apply(params, IDS), pooled

    rows = TABLE[IDS] * (IDS >= 0)[..., None]
    pooled = (rows * X[..., :1]).sum(1) / [[3], [1]]
    params = {"embedding": jnp.asarray(TABLE)}
    assert_close(quick_jit(run)(params), (rows, pooled))
    assert jaxops.explain(run, params)[0][:2] == ("embedding_bag", implementation)


@pytest.mark.parametrize("method", ["__call__", "bag"])
def test_embed_does_not_cast_the_table(api, method):
    layer = api(api.ours.Embed, 7, 4, dtype=jnp.bfloat16)
    program = jax.make_jaxpr(lambda p: layer.apply(p, IDS, method))({"embedding": TABLE})
    assert program.out_avals[0].dtype == jnp.bfloat16
    assert "f32[7,4]" in str(program)
    assert "bf16[7,4]" not in str(program)


def test_prelu_learns_a_slope_for_each_block(api):
    layer = api(api.ours.PReLU, num_slopes=2)
    run = quick_jit(jax.value_and_grad(lambda params: layer.apply(params, X).sum()))
    total, grads = run({"negative_slope": np.float32([0.5, 3])})
    assert_close(total, np.where(X > 0, X, X * [0.5, 0.5, 3, 3]).sum())
    assert_close(grads, np.minimum(X, 0).reshape(6, 2, 2).sum((0, 2)))


@pytest.mark.parametrize(
    ("name", "sizes", "options", "message"),
    [
        ("BatchFC", (2, 4, 5), {"implementation": "simd"}, "implementation must be one of"),
        ("BatchFC", (2, 4, 5), {"slot_axis": 3}, "slot_axis must be one of"),
        ("BatchFC", (2, 4, -1), {}, "features must be at least 1"),
        ("PReLU", (), {"num_slopes": 0}, "num_slopes must be at least 1"),
        ("PReLU", (), {"num_slopes": 3}, "K divides the last axis"),
    ],
)
def test_errors(api, name, sizes, options, message):
    layer = api(getattr(api.ours, name), *sizes, **options)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: layer.apply(layer.init(x), x), X)


def test_errors_name_what_the_caller_passed():
    layer = jaxops.nnx.BatchFC(2, 3, 4, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"inputs must have shape \(2, 5, 3\)"):
        layer(np.ones((2, 5, 4)))
    with pytest.raises(TypeError, match="negative_slope_init must be a number"):
        jaxops.nnx.PReLU(nnx.initializers.ones)
