"""Every public operation on a mesh, and in an export."""

import functools
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from tests.support.every_op import (
    ARGS,
    CALLS,
    LABELS,
    PROBS,
    X,
    assert_leaves_close,
    call_all,
    on_one_device,
    with_gradients,
)
from tests.support.matrix_cases import normal
from tests.support.meshes import MESH_TYPES, exchanged, make_mesh
from tests.support.programs import QUICK, quick_jit

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.optimize(False)]

BY_BATCH = {
    name: (P("a"),) * len(call.batched) + (P(),) * len(call.shared) for name, call in CALLS.items()
}
# These calls build a sparse matrix from the batch, which has no axis to shard, or use `vmap`.
GATHERING = {"embedding_scatter_add", "sampled_matmul", "sequence_softmax", "update_rows"} | {
    name for name in CALLS if name.startswith(("row_sparse", "sparse_"))
}


def check_calls(names, specs, function=call_all):
    """Compare results and gradients with one device's. Returns the results, and the program."""

    def chosen(tree):
        return {name: tree[name] for name in names}

    args = jax.device_put(chosen(ARGS), chosen(specs))
    compiled = quick_jit(with_gradients(function)).lower(args).compile()
    found = compiled(args)
    assert_leaves_close(found, tuple(map(chosen, on_one_device())))
    return found[0], compiled.as_text()


@pytest.mark.parametrize("kind", MESH_TYPES, ids=str)
def test_a_sharded_batch(kind, simd):
    with jax.set_mesh(make_mesh(kind, a=4)):
        check_calls(GATHERING, BY_BATCH)
        results, text = check_calls(set(CALLS) - GATHERING, BY_BATCH)
    assert set(exchanged(text)) == {"all-reduce"}
    for kernel in "recurrent_forward", "recurrent_backward", "sparse_", "top_k":
        assert f'custom_call_target="jaxops_{kernel}' in text
    if kind == AxisType.Explicit:  # On an automatic mesh, XLA need not shard a constant.
        assert {y.sharding.spec[0] for y in jax.tree.leaves(results)} == {"a"}


def test_inside_shard_map():
    with jax.set_mesh(make_mesh(AxisType.Explicit, a=4)):
        function = jax.shard_map(call_all, in_specs=(BY_BATCH,), out_specs=P("a"))
        _, text = check_calls(CALLS, BY_BATCH, function)
    assert set(exchanged(text)) == {"all-reduce"}


@pytest.mark.version_independent
def test_automatic_axes_may_shard_the_last_two_axes_of_everything():
    specs = jax.tree.map(lambda x: P(*[None] * (x.ndim - 2), *("a", "b")[-x.ndim :]), ARGS)
    with jax.set_mesh(make_mesh(AxisType.Auto, a=2, b=2)):
        check_calls(CALLS, specs)


@pytest.mark.parametrize("spec", [P("a"), P(None, "a")], ids=str)
def test_a_gradient_for_each_example_with_weights_made_outside_the_mesh(spec):
    """Either the mapped axis is sharded, or the batch inside it."""
    shared = {name: jax.device_put(call.shared) for name, call in CALLS.items()}

    @functools.partial(jax.vmap, in_axes=(0, None))
    def run(batched, shared):
        return with_gradients(call_all)({name: batched[name] + shared[name] for name in CALLS})

    with jax.set_mesh(make_mesh(AxisType.Explicit, a=2)):
        batched = {name: call.batched for name, call in CALLS.items()}
        batched = jax.tree.map(lambda x: jax.device_put(np.stack([x, x]), spec), batched)
        found = jax.device_get(quick_jit(run)(batched, shared))
    assert_leaves_close(jax.tree.map(lambda x: x[1], found), on_one_device())


def _batch_fc(x, w, b):
    return jnp.tanh((x[..., None] * w).sum(2) + b)


def _cross_entropy(probs, labels):
    picked = jnp.take_along_axis(probs, labels[:, None], 1)[:, 0]
    return jnp.where(labels < 0, 0, -jnp.log(picked))


SLOTS = P(None, "a")
PLAIN_JNP = [
    ("batch_fc", (SLOTS, P(), P()), _batch_fc),
    ("batch_fc", (P(), P("a"), P()), _batch_fc),
    ("batch_fc", (P(), P(None, None, "a"), P(None, "a")), _batch_fc),
    ("batch_transpose", (SLOTS,), jnp.matrix_transpose),
    ("add_shared_bias", (SLOTS, P()), lambda x, bias: x + jnp.repeat(bias, 3)),
    ("aggregate", (SLOTS, P()), lambda x, y: (x * y).sum(1)),
    ("reduce_max", (SLOTS,), lambda x: x.max(1)),
    ("reduce_sum", (SLOTS,), lambda x: x.sum(1)),
    ("softmax", (SLOTS, SLOTS), lambda x, where: jax.nn.softmax(x, where=where)),
    (
        "multi_label_cross_entropy",
        (P(), P("a")),
        lambda p, y: -(y * jnp.log(p) + ~y * jnp.log1p(-p)).sum(1),
    ),
]


def test_other_explicit_axes_give_the_values_and_the_sharding_of_plain_jnp():
    def run(functions):
        def call_each(args):
            return [function(*xs) for function, xs in zip(functions, args, strict=True)]

        args = [jax.device_put(ARGS[name], specs) for name, specs, _ in PLAIN_JNP]
        return quick_jit(with_gradients(call_each))(args)

    with jax.set_mesh(make_mesh(AxisType.Explicit, a=2)):
        found = run([CALLS[name].function for name, *_ in PLAIN_JNP])
        expected = run([plain for *_, plain in PLAIN_JNP])
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert jax.typeof(x) == jax.typeof(y)
    assert_leaves_close(found, expected)


def test_labels_may_be_sharded_where_the_scores_are_not():
    with jax.set_mesh(make_mesh(AxisType.Explicit, a=2)):
        names = "cross_entropy", "cross_entropy_with_logits"
        check_calls(names, dict.fromkeys(names, (P(), P("a"))))


@pytest.mark.parametrize(
    ("function", "plain", "args"),
    [
        (jaxops.cross_entropy, _cross_entropy, (PROBS, LABELS)),
        (lambda *xs: jaxops.concat(xs), lambda *xs: jnp.concat(xs), (X, normal(2, 6))),
    ],
    ids=["cross_entropy", "concat"],
)
def test_an_explicit_sharding_that_plain_jnp_refuses_gets_the_same_error(function, plain, args):
    def refusal(function):
        with pytest.raises(Exception, match="sharding") as caught:
            jax.eval_shape(function, *jax.device_put(args, (SLOTS, P())))
        return caught.type

    with jax.set_mesh(make_mesh(AxisType.Explicit, a=2)):
        assert refusal(function) is refusal(plain)


LOADER = """
import pickle, sys

sys.modules["jaxops"] = sys.modules["pallas_kernels"] = None  # Importing either now raises.
import jax

jax.config.update("jax_platforms", "cpu")
serialized, args, options = pickle.load(sys.stdin.buffer)
results = jax.jit(jax.export.deserialize(serialized).call, compiler_options=options)(args)
pickle.dump(jax.device_get(results), sys.stdout.buffer)
"""


def test_an_export_of_everything_runs_in_a_process_without_jaxops(simd, tmp_path):
    """It returns plain arrays: only jaxops can restore a record such as `LSTMCarry`."""
    function = jax.jit(lambda args: jax.tree.leaves(with_gradients(call_all)(args)))
    exported = jax.export.export(function, platforms=["cpu"])(ARGS)
    command = [sys.executable, "-I", "-c", LOADER]
    given = pickle.dumps((exported.serialize(), ARGS, QUICK))
    output = subprocess.run(command, input=given, stdout=subprocess.PIPE, cwd=tmp_path, check=True)
    assert_leaves_close(pickle.loads(output.stdout), jax.tree.leaves(on_one_device()))
