"""Tuning, and the dispatch that follows its table."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
import jaxops.nnx
from jaxops._dispatch import table
from jaxops._tuning import trial
from jaxops._tuning.tune import Grid, tune
from pallas_kernels import lstm as kernel


def wrong_with_long_chunks(tried):
    """The real trial, of a kernel that is off by a tenth in the configuration tried first."""
    if tried.config.chunk == 8:
        sound = kernel.lstm
        kernel.lstm = lambda *a, **k: jax.tree.map(lambda x: 1.1 * x, sound(*a, **k))
    trial._ROUNDS = 1  # One configuration is left, so its time decides nothing.
    return trial.prepare(tried)


@pytest.mark.long
def test_a_wrong_configuration_is_reported_and_never_chosen(capsys):
    grid = Grid(("bfloat16",), (8,), ((2, 2),), interpret=jax.default_backend() != "gpu")
    (entry,) = tune(grid, workers=2, seconds=300, prepare=wrong_with_long_chunks)
    assert entry.config["chunk"] == 4
    assert "Rejected bfloat16, H = 8, {'chunk': 8" in capsys.readouterr().out


@pytest.mark.parametrize("error", [np.nan, np.inf, 0.1])
def test_the_check_fails_on_any_wrong_array(error):
    right = [np.ones(3), np.ones(3)]
    with pytest.raises(ArithmeticError):
        trial.check([right[0], right[1] + error], right, 0.01)


def test_tune_says_that_it_needs_a_gpu():
    command = [sys.executable, "-m", "jaxops", "tune"]
    done = subprocess.run(command, capture_output=True, env={**os.environ, "JAX_PLATFORMS": "cpu"})
    assert done.returncode == 1
    assert b"finds no GPU" in done.stderr


@pytest.fixture
def tuned_card(tmp_path, monkeypatch):
    """Trace for a GPU whose table has the kernel winning up to 128 units."""
    kind, config = "NVIDIA H100 of the tests", {"chunk": 4, "weight_registers": 160}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    entries = [
        table.Entry("float32", 128, 32, 8, config, 1.0, 2.0),
        table.Entry("float32", 256, 32, 8, config, 2.0, 1.0),
    ]
    table.update(table.user_path(kind), kind, {"lstm": entries})
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=None, platform="gpu")
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
    return lambda: jax.sharding.use_abstract_mesh(mesh)


@pytest.mark.parametrize(
    ("hidden", "options", "implementation", "reason"),
    [
        (100, {}, "pallas", "measured faster"),
        (200, {}, "xla", "XLA was measured"),
        (100, {"precision": "highest"}, "xla", "TF32"),
        (200, {"implementation": "pallas"}, "pallas", "requested"),
    ],
)
def test_dispatch_follows_the_table(tuned_card, hidden, options, implementation, reason):
    weights, x = jaxops.lstm_init(jax.random.key(0), 3, hidden), jnp.ones((5, 20, 3))
    with tuned_card():
        (choice,) = jaxops.explain(jaxops.lstm, weights, x, **options)
    assert choice.implementation == implementation
    assert reason in choice.reason


def test_the_flax_module_follows_the_table(tuned_card):
    rnn, x = jaxops.nnx.RNN(nnx.LSTMCell(3, 100, rngs=nnx.Rngs(0))), jnp.ones((5, 20, 3))
    with tuned_card():
        (choice,) = jaxops.explain(lambda rnn, x: rnn(x), rnn, x)
    assert choice.implementation == "pallas"


@pytest.mark.long
def test_the_gpu_report_rehearses(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_report", tmp_path, "--rehearse"]
    subprocess.run(command, check=True, env={**os.environ, "JAX_PLATFORMS": "cpu"})
    assert "1 passed" in (tmp_path / "tests.log").read_text()
    (entry,) = table.read(tmp_path / "jaxops" / "cpu.json")["lstm"]
    assert entry.kernel_ms > 0
    ours, flax, xla = (tmp_path / "race.md").read_text().splitlines()[-1].split("|")[3:6]
    assert min(map(float, (ours, flax, xla))) > 0
