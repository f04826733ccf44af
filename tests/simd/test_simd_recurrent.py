"""The time loop under configurations that the public API would not pick at such small sizes.

It is compared with XLA's loop on the same graph. tests/recurrent compares both with the cell.
"""

import concurrent.futures
import functools
from typing import NamedTuple

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._cell import parts
from jaxops._cell.graph import Operands, Step, Wanted, width
from jaxops._ops.recurrent import tracing, xla
from jaxops._simd import library, recurrent
from jaxops._simd.assembler import assemble
from tests.support.cells import CELLS, case_of, named_case
from tests.support.random_cells import cell_cases

pytestmark = [pytest.mark.usefixtures("simd"), pytest.mark.optimize(False)]


class Problem(NamedTuple):
    step: Step
    operands: Operands
    cotangents: tuple


def step_of(case):
    weights, carry, _, x = case.floats
    traced = tracing.trace_cell(case.step, weights, carry, x, 1, others=())
    return parts.take_apart(traced.cell, len(traced.carry)).fused.step


def named_step(name, in_features, hidden):
    return step_of(named_case(name, in_features=in_features, hidden=hidden))


def make_problem(step, steps, batch, *, flags=True, seed=0):
    rng = np.random.default_rng(seed)

    def draw(values, *shape, low=-1.0):
        return [rng.uniform(low, 1, (*shape, width(v))).astype(np.float32) for v in values]

    inputs = draw(step.d_inputs, steps, batch) or [np.zeros((steps, batch, 1), np.float32)]
    d_outputs, live, clear = draw(step.outputs, steps, batch), None, None
    if flags:
        live = rng.random((steps, batch)) < rng.uniform(0.2, 1.2, batch)
        clear = live & (rng.random((steps, batch)) < 0.2)
        for array in *inputs, *d_outputs:
            array[~live] = np.nan
    matrices = [rng.normal(0, s[0] ** -0.5, s).astype(np.float32) for s in step.matrix_shapes]
    vectors = draw(step.d_vectors, low=0.5)  # Some are divisors.
    carry, reset = draw(step.carry, batch, low=0.1), draw(step.carry, low=0.1)
    operands = Operands(matrices, vectors, carry, reset if flags else None, inputs, live, clear)
    return Problem(step, operands, (draw(step.carry, batch), d_outputs))


def everything(step):
    counts = map(len, (step.d_products, step.d_vectors))
    inputs = (True,) * len(step.d_inputs) or (False,)
    return Wanted(*((True,) * count for count in counts), inputs)


@functools.cache
def with_gradients(passes, **options):
    def run(operands, cotangents):
        results, pullback = passes(operands, **options)
        return results, pullback(operands, *cotangents)

    return jax.jit(run)


def run_kernel(problem, *, reverse=False, wanted=None, **overrides):
    step, *arrays = problem
    config = recurrent.SimdRecurrentConfig(library.widths()[0], True, 1, 1, 16, 3)
    options = {"step": step, "reverse": reverse, "wanted": wanted or everything(step)}
    config = config._replace(**overrides)
    return with_gradients(recurrent.recurrent, config=config, **options)(*arrays)


def run_xla(problem, *, reverse=False):
    step, *arrays = problem
    return with_gradients(xla.recurrent, step=step, reverse=reverse, wanted=everything(step))(
        *arrays
    )


def assert_close(actual, expected, tolerance=1e-5):
    def check(actual, expected):
        bound = tolerance * max(1, np.abs(expected).max())
        np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, equal_nan=False)

    jax.tree.map(check, actual, expected)


def assert_identical(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


# Between them: each tile height, each kind of partial vector and panel, and several blocks.
SIZES = [(1, 1, 1, 1), (1, 3, 70, 67), (1, 13, 300, 33), (9, 1, 5, 48), (7, 11, 3, 19)]
SIZES += [(3, 5, 263, 131), (2, 300, 17, 6), (6, 2, 33, 270), (1, 7, 9, 165), (1, 4, 13, 515)]


@pytest.mark.parametrize("flags", [False, True])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.version_independent
def test_every_width_at_every_size(sizes, flags):
    problem = make_problem(named_step("LSTM", *sizes[2:]), *sizes[:2], flags=flags)
    expected = run_xla(problem)
    for vector_width in library.widths():
        assert_close(run_kernel(problem, width=vector_width), expected)


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.version_independent
def test_every_cell_with_groups_and_teams(name):
    problem = make_problem(named_step(name, 5, 21), 9, 7)
    expected = run_xla(problem)
    for config in {"max_groups": 8, "max_team": 8}, {"max_team": 8, "chunk_steps": 1}:
        assert_close(run_kernel(problem, **config), expected)


@pytest.mark.long
@pytest.mark.version_independent
@hypothesis.settings(max_examples=15, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(case=cell_cases())
def test_a_random_cell_at_every_width(case):
    hypothesis.assume("empty" not in case.explain().reason)  # As a slice may be.
    problem = make_problem(step_of(case), 6, 7)
    expected = run_xla(problem)
    for n, vector_width in enumerate(library.widths()):
        threads = {"max_groups": 1 + n % 2, "max_team": 4}
        assert_close(run_kernel(problem, width=vector_width, **threads), expected, 5e-5)


def _swap(w, carry, x):
    return (carry[1], carry[0]), carry[0] * x


def _linear(w, carry, x):
    """The gradient of each product's result is just that of the new carry."""
    return (carry[0] @ w, x @ w), ()


def _constant(w, carry, x):
    return (jnp.ones_like(x), w[0]), (x, x)


def _unread_product(w, carry, x):
    return (jax.lax.stop_gradient(carry[0] @ w) + x, carry[0] @ w.T), carry[1]


@pytest.mark.parametrize("cell", [_swap, _linear, _constant, _unread_product])
@pytest.mark.version_independent
def test_results_that_no_instruction_of_their_own_computes(cell):
    state = np.zeros((1, 5), np.float32)
    step = step_of(case_of(cell, np.zeros((5, 5), np.float32), (state, state), state[None]))
    problem = make_problem(step, 7, 4)
    assert_close(run_kernel(problem, chunk_steps=5), run_xla(problem))


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize(("max_groups", "max_team"), [(1, 1), (1, 8), (8, 1), (2, 2), (8, 64)])
@pytest.mark.version_independent(except_for="8-64")
def test_every_way_of_sharing_the_work(max_groups, max_team, time_major):
    problem = make_problem(named_step("LSTM", 21, 37), 12, 9)
    config = {"max_groups": max_groups, "max_team": max_team, "time_major": time_major}
    result = run_kernel(problem, reverse=True, **config)
    assert_close(result, run_xla(problem, reverse=True))
    for _ in range(20):
        assert_identical(run_kernel(problem, reverse=True, **config), result)


@pytest.mark.parametrize("live_rows", [[], [0], [4], [1, 3]], ids=str)
@pytest.mark.version_independent
def test_groups_with_nothing_to_do(live_rows):
    step, operands, cotangents = make_problem(named_step("LSTM", 4, 6), 3, 5, flags=False)
    live = np.zeros((3, 5), bool)
    live[:, live_rows] = True
    problem = Problem(step, operands._replace(live=live), cotangents)
    assert_close(run_kernel(problem, max_groups=8, max_team=8), run_xla(problem))


@pytest.mark.version_independent
def test_what_is_saved_is_zero_beyond_the_live_steps():
    step, operands, _ = make_problem(named_step("GRU", 4, 6), 30, 5)
    config = recurrent.plan(step=step, steps=30, batch=5)._replace(max_groups=8)
    options = {"step": step, "reverse": False, "wanted": everything(step), "config": config}
    _, saved = jax.tree.leaves(recurrent.recurrent(operands, **options)[1])
    assert saved.any(axis=1).sum() == operands.live.sum()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.version_independent
def test_h_is_rounded_at_every_step_as_if_it_were_stored(dtype):
    weights = jaxops.lstm_init(jax.random.key(0), 5, 11, dtype=dtype)
    x = jax.random.normal(jax.random.key(1), (3, 2, 5), dtype)

    def run(x, carry=None):
        return jaxops.lstm(weights, x, initial_carry=carry, implementation="simd")[0]

    assert_identical(run(x), run(x[:, 1:], run(x[:, :1])))


@pytest.mark.version_independent
def test_a_product_rounds_its_operand_to_the_type_of_the_matrix():
    def cell(h, x):
        return h, jnp.dot(h * x, np.ones((1, 1), jnp.bfloat16), preferred_element_type="float32")

    x = np.full((1, 2, 1), 1 + 2**-7, jnp.bfloat16)
    _, ys = jaxops.recurrent(cell, x[:, 0], x, implementation="simd")
    np.testing.assert_array_equal(ys, 1 + 2**-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "sizes", [(1, 3, 70, 67), (12, 1, 5, 270), (7, 11, 263, 19), (2, 7, 263, 35)], ids=str
)
@pytest.mark.version_independent
def test_16_bit_arrays_give_the_rounded_results_of_wide_ones(sizes, dtype):
    step, operands, (d_last, d_outputs) = make_problem(named_step("LSTM", *sizes[2:]), *sizes[:2])

    def run(stored, **config):
        arrays = operands.matrices, operands.vectors, operands.inputs, d_outputs
        matrices, vectors, inputs, d = jax.tree.map(
            lambda a: a.astype(dtype).astype(stored), arrays
        )
        new = operands._replace(matrices=matrices, vectors=vectors, inputs=inputs)
        typed = step._replace(output_dtypes=(np.dtype(stored),))
        return run_kernel(Problem(typed, new, (d_last, d)), **config)

    def check(actual, expected):
        rounding = float(jnp.finfo(actual.dtype).eps) / 2
        np.testing.assert_allclose(np.float32(actual), expected, rounding, 2e-5, equal_nan=False)

    expected = run(np.float32)
    for n, vector_width in enumerate(library.widths()):
        actual = run(dtype, width=vector_width, max_groups=1 + n % 2, max_team=2)
        assert actual[0][1][0].dtype == actual[1].matrices[0].dtype == dtype
        jax.tree.map(check, actual, expected)


@pytest.mark.parametrize("sets_per_thread", [1, 100])
def test_nested_vmaps_over_weights_and_data_are_one_call_for_each_pass(sets_per_thread):
    step = named_step("LSTM", 5, 19)
    problems = [make_problem(step, 4, 5, seed=seed) for seed in range(3)]
    matrices = jax.tree.map(lambda *a: np.stack(a), *(p.operands.matrices for p in problems))
    data = jax.tree.map(lambda *a: np.stack(a), *(p[1:] for p in problems[:2]))

    def one(run, matrices, data):
        return run(Problem(step, data[0]._replace(matrices=matrices), data[1]))

    def every(run):
        return jax.jit(jax.vmap(jax.vmap(functools.partial(one, run), (0, None)), (None, 0)))

    kernel = every(functools.partial(run_kernel, max_groups=2, sets_per_thread=sets_per_thread))
    assert_close(kernel(matrices, data), every(run_xla)(matrices, data))
    text = kernel.lower(matrices, data).as_text()
    assert (text.count("custom_call"), text.count("while")) == (2, 0)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.version_independent
def test_a_short_call_reads_the_blocks_instead_of_the_matrices(name):
    step, operands, _ = problem = make_problem(named_step(name, 5, 21), 2, 7)
    blocks = [np.split(matrix, [3, 40], axis=1) for matrix in operands.matrices]
    operands = operands._replace(matrices=[m * np.nan for m in operands.matrices], blocks=blocks)
    config = recurrent.plan(step=step, steps=2, batch=7)._replace(max_team=2)
    results, _ = recurrent.recurrent(operands, step=step, reverse=False, wanted=None, config=config)
    assert_close(results, run_xla(problem)[0])


@pytest.mark.optimize(True)
def test_a_step_copies_no_weights_that_a_scan_closes_over():
    weights = jaxops.lstm_init(jax.random.key(0), 256, 256)

    def step(carry, x):
        return jax.lax.cond(
            x[0, 0] > 0, lambda: jaxops.lstm_cell(weights, carry, x), lambda: (carry, x)
        )

    x = np.ones((4, 1, 256), np.float32)
    carry = jaxops.LSTMCarry(x[0], x[0])
    compiled = jax.jit(lambda x: jax.lax.scan(step, carry, x)).lower(x).compile()
    assert "jaxops_recurrent_forward" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < weights.kernel.nbytes


def test_one_step_does_not_join_the_matrices_of_its_gates():
    def run(gates, h):
        def cell(h, x):
            return jnp.tanh(h @ gates[0]) * (h @ gates[1]) + x, ()

        return jaxops.recurrent(cell, h, h[:, None], implementation="simd")[0]

    gates, h = [np.eye(19, dtype=np.float32) * k for k in (1, 2)], np.ones((3, 19), np.float32)
    compiled = jax.jit(run).lower(gates, h).compile()
    assert "f32[19,38]" not in compiled.as_text()
    assert_close(compiled(gates, h), h * (2 * np.tanh(1) + 1))


def test_unwanted_gradients_are_skipped():
    problem = make_problem(step := named_step("LSTM", 5, 3), 6, 2)
    wanted = Wanted(matrices=(False, True), vectors=(False,), inputs=(False,))
    program = assemble(step, wanted).backward
    products = [i.op for i in program.instructions if "product" in i.op or "sum" in i.op]
    assert products == ["transposed_product", "sum_lagged"]
    some, every = run_kernel(problem, wanted=wanted)[1], run_kernel(problem)[1]
    expected = {"matrices": [None, every.matrices[1]], "vectors": [None], "inputs": [None]}
    assert_identical(some, every._replace(**expected))


def test_an_lstm_adds_its_bias_within_a_product_and_copies_only_the_old_cell():
    step = named_step("LSTM", 5, 3)
    forward, backward, *_ = assemble(step, everything(step))
    ops = [[instruction.op for instruction in p.instructions] for p in (forward, backward)]
    assert ops[0][:3] == ["load", "product", "product"]
    assert [(each.count("copy"), each.count("add")) for each in ops] == [(1, 0), (0, 2)]


def test_plan_says_why_it_declines():
    step = named_step("GRU", 4, 5)
    assert isinstance(recurrent.plan(step=step, steps=2, batch=3), recurrent.SimdRecurrentConfig)
    wide = step._replace(dtype=np.dtype(np.float64))
    assert "not float64" in recurrent.plan(step=wide, steps=2, batch=3)


@pytest.mark.parametrize(
    ("steps", "batch", "hidden", "expected"),
    [(600, 1, 4, "xla"), (20, 32, 2, "xla"), (600, 1, 32, "simd"), (20, 32, 8, "simd")],
)
def test_a_long_loop_of_a_tiny_cell_runs_on_xla(steps, batch, hidden, expected):
    case = named_case("Elman", steps=steps, batch=batch, hidden=hidden)
    assert case.explain().implementation == expected


@pytest.mark.parametrize(
    ("batch", "hidden", "transposed", "expected"),
    [
        (1, 1024, False, "simd"),
        (1, 1024, True, "xla"),
        (16, 512, True, "simd"),
        (16, 64, False, "xla"),
        (1, 512, False, "xla"),
        (2, 512, False, "simd"),
    ],
)
def test_one_step_must_repay_the_call_and_any_transpose(batch, hidden, transposed, expected):
    def cell(w, h, x):
        return jnp.tanh((w @ h if transposed else h @ w) + x), ()

    h = np.zeros((batch, hidden), np.float32)

    def run(w):
        return jaxops.recurrent(functools.partial(cell, w), h, h[:, None])

    [choice] = jaxops.explain(run, jnp.zeros((hidden, hidden)))
    assert choice.implementation == expected


def test_a_frame_with_constant_weights_takes_the_kernel_from_a_smaller_size():
    weights, x = jaxops.gru_init(jax.random.key(0), 128, 128), np.zeros((1, 128), np.float32)
    [closed] = jaxops.explain(lambda x: jaxops.gru_cell(weights, None, x), x)
    [given] = jaxops.explain(jaxops.gru_cell, weights, None, x)
    assert (closed.implementation, given.implementation) == ("simd", "xla")


@pytest.mark.parametrize(
    ("in_features", "hidden", "max_groups"),
    [
        (128, 128, 64),  # Weights of 0.5 MiB: a group for every sequence.
        (8000, 128, 5),  # 16 MiB: four copies fit in 64 MiB.
        (80000, 128, 2),  # 157 MiB: none fits, but two threads still get a group each.
    ],
)
def test_plan_limits_the_copies_of_the_weight_gradients(in_features, hidden, max_groups):
    def floats(*shape):
        return np.broadcast_to(np.float32(0), shape)

    cell = CELLS["LSTM"]
    weights = {k: floats(*shape) for k, shape in cell.weight_shapes(in_features, hidden).items()}
    case = case_of(cell.step, weights, (floats(1, hidden),) * 2, floats(1, 1, in_features))
    assert recurrent.plan(step=step_of(case), steps=100, batch=64).max_groups == max_groups


def test_calls_from_several_threads_at_once():
    step = named_step("LSTM", 16, 40)
    problems = [make_problem(step, 20, 6, seed=seed) for seed in range(8)]

    def run(job):
        threads = {"max_team": 8} if job % 2 else {"max_groups": 8}
        return jax.device_get(run_kernel(problems[job % len(problems)], **threads))

    expected = [run(job) for job in range(len(problems))]
    with concurrent.futures.ThreadPoolExecutor(len(problems)) as pool:
        assert_identical(list(pool.map(run, range(10 * len(problems)))), 10 * expected)
