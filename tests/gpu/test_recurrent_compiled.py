"""The kernels as compiled for an H100, which checks what the interpreter ignores.

That is layouts, the size of shared memory, registers, and the transforms that it cannot run.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._tuning import trial
from tests.gpu import h100
from tests.gpu.cells import gpu_case
from tests.support import tables, transforms
from tests.support.cases import make_case
from tests.support.cells import EVERY_RULE
from tests.support.meshes import exchanged

SHARED, BY_ROWS = jax.P(), jax.P("data")

# XLA's matmuls are not under test, and cuBLAS calls need no compiling.
compile_in_child = functools.partial(h100.compile_in_child, xla_gpu_enable_triton_gemm=False)


def training_step(name, case):
    """One of `tune`'s trials."""
    function, args = jax.eval_shape(lambda: trial.materialize(trial.module(name).trial, case))
    return functools.partial(function, "pallas"), args, [SHARED] * len(args)


def with_every_option(name, dtype, hidden, config, peephole=False, steps=37):
    """Every option that costs registers or shared memory."""
    options = {"sequence_options": True, "cell_clip": True, "return_cells": True}
    sizes = {"dtype": dtype, "steps": steps, "batch": 11, "hidden": hidden}
    return training_step(name, sizes | options | {"config": config, "peephole": peephole})


def configs(name, dtype, hidden):
    return trial.module(name).configs({"dtype": dtype, "hidden": hidden})


def largest_with(dtype):
    """For each configuration that `tune` can choose, the most hidden units that get it."""
    found = {str(c): (n, c) for n in range(64, 1025, 64) for c in configs("lstm", dtype, n)}
    # Without peepholes more weights stay in registers, so the very largest may spill either way.
    largest = max(found.values(), key=lambda pair: pair[0])
    return [("lstm", dtype, *largest, False), *(("lstm", dtype, *x, True) for x in found.values())]


EXTREMES = [
    *largest_with("bfloat16"),
    *largest_with("float32"),
    ("lstm", "float16", 704, None, True),  # An odd number of blocks.
    *(("lstm", dtype, 1, None, True) for dtype in ("float16", "float32")),
    ("gru", "bfloat16", 768, None, False),
    ("gru", "float32", 512, None, False),
]


@pytest.mark.parametrize(("name", "dtype", "hidden", "config", "peephole"), EXTREMES, ids=str)
def test_the_extremes_use_tensor_cores_and_do_not_spill(name, dtype, hidden, config, peephole):
    assert_lean(compile_in_child(with_every_option, name, dtype, hidden, config, peephole))


def cell_step(name, hidden, options):
    case = gpu_case(name, steps=37, batch=11, hidden=hidden, **options)

    def step(floats):
        results, pullback = jax.vjp(functools.partial(case.run, "pallas"), *floats)
        return results, pullback(jax.tree.map(cotangent, results))

    def cotangent(y):
        return np.zeros(y.shape, jax.float0) if y.dtype == bool else y

    return step, (case.floats,), (SHARED,)


@pytest.mark.parametrize(
    ("name", "hidden", "options"),
    [
        ("Elman", 512, EVERY_RULE),
        ("sLSTM", 512, EVERY_RULE),
        ("leaky", 70, EVERY_RULE),
        ("gated operand", 70, {}),
        pytest.param("functions", 70, {}, marks=pytest.mark.oldest_jax),
    ],
    ids=str,
)
def test_other_cells_lower_and_do_not_spill(name, hidden, options):
    assert_lean(compile_in_child(cell_step, name, hidden, options))


def assert_lean(report):
    assert (report.launches, len(report.kernels), report.count("while")) == (2, 2, 0)
    for compiled in report.kernels:
        assert compiled.spill_bytes == 0
        assert compiled.uses("mma")
        assert compiled.uses("st.async")  # A store to distributed shared memory.
        assert compiled.uses("trap")  # It ends a wait for a lost peer.


@pytest.mark.oldest_jax
def test_a_loop_of_three_chunks_does_not_spill():
    (config,) = configs("lstm", "float32", 512)
    steps = 3 * config["chunk"]
    report = compile_in_child(with_every_option, "lstm", "float32", 512, config, False, steps)
    assert [compiled.spill_bytes for compiled in report.kernels] == [0, 0]


def public_step(implementation, wrap, options, batch=16):
    def step(weights, x, flags):
        def lstm(weights, x):
            return jaxops.lstm(weights, x, implementation=implementation, **flags, **options)

        return jax.grad(transforms.loss(WRAPPERS[wrap](lstm)), (0, 1))(weights, x)

    sizes = {"steps": 100, "batch": batch, "hidden": 40, "dtype": jnp.bfloat16}
    case = make_case(**sizes, lengths=True, resets=True)
    return step, (case.weights, case.x, case.flags), (SHARED, BY_ROWS, BY_ROWS)


def over_weights(lstm):
    return lambda weights, x: jax.vmap(lstm, (0, None))(
        jax.tree.map(lambda w: jnp.stack([w, -w]), weights), x
    )


WRAPPERS = {None: lambda lstm: lstm, "checkpoint": jax.checkpoint, "vmap": over_weights}


@pytest.mark.parametrize(
    ("wrap", "options", "launches", "loops"),
    [
        ("vmap", {"reverse": True, "gate_fn": "relu", "activation_fn": "linear"}, 2, 0),
        (None, {"checkpoint_every": 30}, 3, 2),
    ],
)
def test_training_keeps_the_kernels(wrap, options, launches, loops):
    report = compile_in_child(public_step, "pallas", wrap, options)
    assert (report.launches, report.count("while")) == (launches, loops)


def more_models_than_a_grid_holds():
    case = make_case(steps=2, batch=1, hidden=1, dtype=jnp.bfloat16)
    many = jax.tree.map(lambda w: jax.ShapeDtypeStruct((70_000, *w.shape), w.dtype), case.weights)
    lstm = jax.vmap(lambda weights, x: jaxops.lstm(weights, x, implementation="pallas"), (0, None))
    return lstm, (many, case.x), (SHARED, SHARED)


def test_a_long_vmap_takes_several_launches():
    assert compile_in_child(more_models_than_a_grid_holds).launches == 2


def step_on_a_tuned_card():
    problem = tables.lstm_problem("bfloat16", steps=8, batch=8, hidden=128)
    tables.write(h100.KIND, lstm=[tables.won(problem, chunk=4, weight_registers=160)])
    return public_step(None, "checkpoint", {}, batch=64)


@pytest.mark.oldest_jax
def test_a_table_picks_the_kernel_and_a_sharded_batch_is_not_gathered():
    report = compile_in_child(step_on_a_tuned_card, gpus=8)
    assert report.launches == 2 + 1  # The checkpoint runs the forward kernel again.
    assert report.count("while") == 0
    assert set(exchanged(report.text)) == {"all-reduce"}
