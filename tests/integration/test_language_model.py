"""The language model example trains, as a user runs it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from examples import language_model
from tests.support.meshes import make_mesh

ROOT = Path(__file__).parents[2]
TEXT = language_model.read_text(None)


@pytest.mark.long
def test_beats_the_bigram_on_a_file_that_is_not_utf8_in_an_ascii_terminal(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_bytes(TEXT[:40_000].tobytes().decode().replace("e", "é").encode("cp1252", "replace"))
    result = subprocess.run(
        [sys.executable, "-m", "examples.language_model", path, "--steps", "60"],
        cwd=ROOT,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert re.search(r"LSTM implementation: (simd|xla|pallas) \(", result.stdout)
    assert re.search(r"Training .* 100%", result.stdout)
    assert re.search(r"60 steps at [1-9][\d,]* bytes per second", result.stdout)
    sample, lstm, bigram = re.search(
        r"Sample:\n(.*)\nHeld-out bits per byte: LSTM ([\d.]+), bigram ([\d.]+)\n$",
        result.stdout,
        re.DOTALL,
    ).groups()
    assert len(sample) > language_model.SAMPLE_BYTES / 2
    assert 1 < float(lstm) < float(bigram) < 5


@pytest.mark.long
def test_the_sample_continues_what_the_model_learnt():
    text = np.frombuffer(b"abacad" * 400, np.uint8)
    training, validation, _ = language_model.split_text(text)
    with jax.set_mesh(make_mesh(AxisType.Auto, batch=1)):
        model = language_model.LanguageModel(nnx.Rngs(0))
        model = language_model.train(model, training, validation, 30)
        sample = language_model.sample(model, text[:32], nnx.Rngs(0)())
    np.testing.assert_array_equal(sample[:24], text[32:56])
