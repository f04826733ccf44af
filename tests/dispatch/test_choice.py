"""Which implementation is chosen, how `explain` reports it, and what happens on export."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import jaxops
from jaxops._ops.recurrent import gpu, xla
from tests.support import tables
from tests.support.cases import assert_close, make_case
from tests.support.programs import BOTH_PASSES, simd_passes

pytestmark = pytest.mark.optimize(False)

CASE = make_case()


def choice(case=CASE, implementation=None):
    (only,) = jaxops.explain(case.run, implementation)
    return only


def traced_for(platform, device_kind):
    device = AbstractDevice(device_kind, None, platform)
    mesh = AbstractMesh((1,), ("device",), (AxisType.Auto,), abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


# Choices are cached with the trace, so a test that patches their inputs uses sizes of its own.


def test_a_cpu_gets_the_kernel_for_a_sequence_and_xla_for_a_small_step(simd):
    assert choice()[:2] == ("lstm", "simd")
    (step,) = jaxops.explain(jaxops.lstm_cell, CASE.weights, None, CASE.x[:, 0])
    assert step[:2] == ("lstm_cell", "xla")


def test_a_named_implementation_is_the_one_that_runs(implementation):
    assert choice(implementation=implementation) == ("lstm", implementation, "requested")
    text = jax.jit(lambda: CASE.run(implementation)).lower().as_text()
    assert simd_passes(text) == ({"forward"} if implementation == "simd" else set())


def test_jaxs_own_activations_reach_the_kernel(simd):
    for function in (
        jax.nn.sigmoid,
        jax.nn.relu,
        jnp.tanh,
        jaxops.linear,
        jaxops.ACTIVATIONS["relu"],
    ):
        assert choice(make_case(activation_fn=function)).implementation == "simd"


def assert_falls_back_unless_forced(case, forced, reason):
    assert choice(case).implementation == "xla"
    assert reason in choice(case).reason
    with pytest.raises(ValueError, match=f"implementation='{forced}' cannot run .*{reason}"):
        choice(case, forced)


def test_an_activation_that_no_kernel_takes_goes_to_xla(cpu):
    assert_falls_back_unless_forced(make_case(gate_fn=jnp.sort), "simd", "sort")


def test_float64_goes_to_xla(simd):
    with jax.enable_x64():
        assert_falls_back_unless_forced(make_case(dtype=np.float64), "simd", "float64")


def test_a_tpu_gets_xla():
    with traced_for("tpu", "TPU v5 lite"):
        assert_falls_back_unless_forced(CASE, "simd", "platform 'tpu'")


def test_an_operation_with_no_kernel_for_the_platform_says_so(cpu):
    x = jnp.ones((2, 2, 2))
    (on_cpu,) = jaxops.explain(jaxops.batch_fc, x, x)
    with traced_for("cuda", "Any"):
        (on_gpu,) = jaxops.explain(jaxops.sequence_softmax, x[0, 0], [0, 2])
    assert on_cpu[1:] == ("xla", "there is no kernel for the platform 'cpu'")
    assert on_gpu[1:] == ("xla", "there is no kernel for the platform 'gpu'")


def test_pallas_cannot_be_forced_on_a_cpu(cpu):
    with pytest.raises(ValueError, match="needs a GPU"):
        CASE.run("pallas")


class TestOnAGpu:
    """A stand-in for the kernel package shows which configuration dispatch reads from a table."""

    @pytest.fixture(autouse=True)
    def configs_used(self, monkeypatch, tmp_path):
        configs = []

        def loop(kernel, *args, **options):
            configs.append(kernel.keywords["config"])
            return xla.recurrent(*args, **options)

        def plan(*, interpret=False, preferred=None, **problem):
            return interpret, preferred and preferred["rows"]

        package = types.SimpleNamespace(recurrent=print, plan=plan)
        monkeypatch.setitem(sys.modules, "pallas_kernels.recurrent", package)
        monkeypatch.setattr(gpu, "loop", types.SimpleNamespace(recurrent=loop), raising=False)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        problem = tables.lstm_problem("float32", steps=8, batch=8, hidden=32)
        tables.write("Measured", lstm=[tables.won(problem, rows=8)])
        monkeypatch.setattr(jax, "__version_info__", max(jax.__version_info__, (0, 11, 2)))
        return configs

    @pytest.mark.parametrize(
        ("device_kind", "requested", "chosen", "configs"),
        [
            ("Measured", None, "pallas", [(False, 8)]),
            ("Measured", "pallas", "pallas", [(False, 8)]),
            ("Other", None, "xla", []),
            ("Other", "pallas", "pallas", [(False, None)]),
            ("Other", "interpret", "interpret", [(True, None)]),
        ],
    )
    def test_only_a_measured_kernel_is_the_default(
        self, device_kind, requested, chosen, configs, configs_used
    ):
        with traced_for("cuda", device_kind):
            assert choice(make_case(steps=8), requested).implementation == chosen
        assert configs_used == configs

    def test_a_kernel_that_does_not_import_costs_only_the_kernel(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "pallas_kernels.recurrent", None)
        with traced_for("cuda", "Measured"):
            assert_falls_back_unless_forced(
                make_case(steps=8, hidden=22), "pallas", "does not load"
            )

    def test_an_old_jax_is_named_as_the_reason(self, monkeypatch):
        monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
        with traced_for("cuda", "Measured"):
            assert_falls_back_unless_forced(
                make_case(steps=8, hidden=23), "pallas", "need jax 0.11.2"
            )


def test_explain_lists_each_call_of_a_step_that_has_already_run(cpu):
    def model(weights, x):
        for _ in range(2):
            carry, ys = jaxops.lstm(weights, x, checkpoint_every=2, implementation="xla")
        carry, _ = lax.scan(lambda c, x: jaxops.lstm_cell(weights, c, x), carry, x.swapaxes(0, 1))
        return jaxops.reduce_sum(jaxops.batch_fc(ys, jnp.ones((5, 7, 1)))) + carry.h.sum()

    step = jax.jit(jax.grad(model))
    step(CASE.weights, CASE.x)
    choices = jaxops.explain(step, CASE.weights, CASE.x)
    assert [c.op for c in choices] == ["lstm", "lstm", "lstm_cell", "batch_fc", "reduce_sum"]
    lines = str(choices).splitlines()
    assert lines[:2] == [
        "op          implementation  reason",
        "lstm        xla             requested",
    ]
    assert len(lines) == 6


def test_explain_with_nothing_to_explain():
    choices = jaxops.explain(jnp.sin, 1.0)
    assert (len(choices), str(choices)) == (0, "no jaxops operation is called")
    with pytest.raises(TypeError, match="fn must be a function, got ndarray"):
        jaxops.explain(CASE.x)


def loss_and_grads(implementation):
    """On plain tuples, which `jax.export` can serialize without being told how."""

    def loss(weights, x, lengths):
        def row(x, n):
            return jaxops.lstm(weights, x, seq_lengths=n, implementation=implementation)[1]

        return jnp.sum(jax.vmap(row)(x, lengths) ** 2)

    case = make_case(lengths=True)
    args = tuple(case.weights), case.x, case.flags["seq_lengths"]
    return jax.jit(lambda *args: (loss(*args), jax.grad(loss)(*args))), args


def test_an_export_swaps_the_kernel_for_xla_and_serializes(simd):
    function, args = loss_and_grads(None)
    assert simd_passes(function.lower(*args).as_text()) == BOTH_PASSES
    exported = jax.export.deserialize(jax.export.export(function)(*args).serialize())
    assert not simd_passes(exported.mlir_module())
    assert_close(exported.call(*args), function(*args))


def test_an_export_may_take_and_return_our_records(cpu):
    def function(weights, x):
        state, w = jnp.zeros((1, 2)), jnp.ones((3, 8))
        block = jaxops.lstm_block_cell(jnp.ones((1, 1)), state, state, w, w[0])
        return jaxops.lstm(weights, x), block

    args = jaxops.LSTMWeights(*CASE.weights), jnp.ones_like(CASE.x)
    serialized = jax.export.export(jax.jit(function))(*args).serialize()
    (carry, outputs), block = jax.export.deserialize(serialized).call(*args)
    assert (type(carry), type(block)) == (jaxops.LSTMCarry, jaxops.LSTMBlock)
    assert_close(((carry, outputs), block), function(*args))


def test_an_export_does_not_swap_a_kernel_that_was_asked_for(simd):
    function, args = loss_and_grads("simd")
    with pytest.raises(ValueError, match="jaxops_"):
        jax.export.export(function)(*args)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowering_for_another_platform_swaps_the_kernel(platform, simd):
    function, args = loss_and_grads(None)
    text = function.trace(*args).lower(lowering_platforms=(platform,)).as_text()
    assert not simd_passes(text)
    assert "stablehlo.while" in text


def test_symbolic_shapes_go_to_xla(cpu):
    case = make_case(lengths=True, resets=True, reverse=True, checkpoint_every=4)

    def loss(x, flags):
        return jnp.sum(case._replace(x=x, flags=flags).run(None)[1] ** 2)

    args = case.x, case.flags
    types = jax.export.symbolic_args_specs(
        args, ("B, T, _", {"seq_lengths": "B", "resets": "B, T"})
    )
    assert jaxops.explain(loss, *types) == (("lstm", "xla", "the shapes are symbolic"),)
    exported = jax.export.export(jax.jit(jax.grad(loss)))(*types)
    (carry, ys), _ = case.expected_vjp(case.random_cotangents())
    _, (_, dx, _) = case.expected_vjp((np.zeros_like(carry), 2 * ys))
    assert_close(exported.call(*args), dx)


def test_explain_leaves_numpy_arguments_on_the_host():
    weights, x = jaxops.lstm_init(jax.random.key(0), 3, 4), np.ones((2, 5, 3), np.float32)
    [choice] = jaxops.explain(lambda w, x: jaxops.lstm(w, np.nan_to_num(x)), weights, x)
    assert choice.op == "lstm"
