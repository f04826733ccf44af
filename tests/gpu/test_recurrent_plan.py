"""Which problems the kernel takes, and the reason it gives for the others."""

import jax
import pytest

from jaxops._ops.recurrent.options import check_cell
from pallas_kernels.lstm import LSTMConfig, candidates, plan


def plan_for(hidden=128, dtype="bfloat16", precision=None, **options):
    cell = check_cell(0.0, None, precision=precision)
    return plan(steps=3, batch=5, in_features=7, hidden=hidden, dtype=dtype, cell=cell, **options)


@pytest.mark.parametrize(
    ("dtype", "limit"), [("bfloat16", 768), ("float16", 768), ("float32", 512)]
)
def test_every_size_up_to_the_limit_is_taken(dtype, limit):
    assert all(isinstance(plan_for(hidden, dtype), LSTMConfig) for hidden in range(1, limit + 1))
    assert f"at most {limit}" in plan_for(limit + 1, dtype)


def test_float64_is_declined():
    assert "not float64" in plan_for(dtype="float64")


def test_float32_is_declined_above_tf32():
    assert "TF32" in plan_for(dtype="float32", precision="highest")
    with jax.default_matmul_precision("highest"):
        assert "TF32" in plan_for(dtype="float32")
        assert isinstance(plan_for(dtype="float32", precision="default"), LSTMConfig)
        assert isinstance(plan_for(dtype="bfloat16"), LSTMConfig)


def test_a_preferred_configuration_is_used_only_if_it_fits():
    assert plan_for(preferred={"chunk": 4, "weight_registers": 160}) == LSTMConfig(4, 160)
    for chunk, registers in (0, 160), (8, 999), (8, 0):
        preferred = {"chunk": chunk, "weight_registers": registers}
        assert plan_for(384, "float32", preferred=preferred) == candidates(384, "float32")[0]
    assert plan_for(768, preferred={"chunk": 2, "weight_registers": 152}) == LSTMConfig(1, 152)
    assert plan_for(preferred={"unknown": 4}) == plan_for()


def test_float32_is_declined_for_an_algorithm_that_is_finer_than_tf32():
    with jax.default_matmul_precision("TF32_TF32_F32_X3"):
        assert "TF32" in plan_for(dtype="float32")


def test_the_interpreter_asks_for_threads_rather_than_hang(monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "2")
    assert "PJRT_NPROC=8" in plan_for(interpret=True)
