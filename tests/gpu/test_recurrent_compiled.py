"""The kernels as compiled for an H100, which checks what the interpreter ignores.

That is layouts, the size of shared memory, registers, and the transforms that it cannot run.
"""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._ops.recurrent.options import check_cell
from pallas_kernels import lstm as kernel
from tests.gpu import h100
from tests.support import tables, transforms
from tests.support.cases import make_case
from tests.support.meshes import exchanged

SHARED, BY_ROWS = jax.P(), jax.P("data")

# XLA's matmuls are not under test, and cuBLAS calls need no compiling.
compile_in_child = functools.partial(h100.compile_in_child, xla_gpu_enable_triton_gemm=False)


def step_with_every_option(dtype, hidden, config, peephole, steps=37):
    """Training with every option that costs registers or shared memory."""
    case = make_case(
        steps=steps,
        batch=11,
        hidden=hidden,
        dtype=jnp.dtype(dtype),
        mask=True,
        resets=True,
        carry=True,
        peephole=peephole,
    )
    flags = case.flags["mask"].T, case.flags["resets"].T
    options = {"cell": check_cell(0.5, 1.0), "reverse": True, "return_cells": True}

    def step(floats, flags):
        def loop(*floats):
            return kernel.lstm(*floats, *flags, config=config, **options)

        return jax.grad(transforms.loss(loop), (0, 1, 2))(*floats)

    floats = tuple(case.weights), case.carry, case.x.swapaxes(0, 1)
    return step, (floats, flags), (SHARED, SHARED)


def largest_with(dtype):
    """For each configuration that `plan` can return, the most hidden units that get it."""
    sizes = {c: hidden for hidden in range(1, 1025) for c in kernel.candidates(hidden, dtype)}
    # Without peepholes more weights stay in registers, so the very largest may spill either way.
    largest = [(n, config, False) for config, n in sizes.items() if n == max(sizes.values())]
    return [(dtype, *case) for case in (*largest, *((n, c, True) for c, n in sizes.items()))]


EXTREMES = [
    *largest_with("bfloat16"),
    *largest_with("float32"),
    ("float16", 704, kernel.candidates(704, "float16")[0], True),  # An odd number of blocks.
    *((dtype, 1, kernel.candidates(1, dtype)[0], True) for dtype in ("float16", "float32")),
]


@pytest.mark.parametrize(("dtype", "hidden", "config", "peephole"), EXTREMES, ids=str)
def test_the_extremes_use_tensor_cores_and_do_not_spill(dtype, hidden, config, peephole):
    report = compile_in_child(step_with_every_option, dtype, hidden, config, peephole)
    assert (report.launches, len(report.kernels), report.count("while")) == (2, 2, 0)
    for compiled in report.kernels:
        assert compiled.spill_bytes == 0
        assert compiled.uses("mma")
        assert compiled.uses("st.async")  # A store to distributed shared memory.
        assert compiled.uses("trap")  # It ends a wait for a lost peer.


@pytest.mark.oldest_jax
def test_a_loop_of_three_chunks_does_not_spill():
    config = kernel.candidates(512, "float32")[0]
    report = compile_in_child(
        step_with_every_option, "float32", 512, config, False, 3 * config.chunk
    )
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
    problem = {"dtype": "bfloat16", "steps": 8, "batch": 8, "hidden": 128}
    tables.write(h100.KIND, lstm=[tables.won(problem, chunk=4, weight_registers=160)])
    return public_step(None, "checkpoint", {}, batch=64)


@pytest.mark.oldest_jax
def test_a_table_picks_the_kernel_and_a_sharded_batch_is_not_gathered():
    report = compile_in_child(step_on_a_tuned_card, gpus=8)
    assert report.launches == 2 + 1  # The checkpoint runs the forward kernel again.
    assert report.count("while") == 0
    assert set(exchanged(report.text)) == {"all-reduce"}
