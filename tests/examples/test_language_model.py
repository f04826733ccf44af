"""The parts of the language model example. tests/integration trains it."""

import sys

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from examples import language_model
from tests.support.meshes import exchanged, make_mesh

TEXT = language_model.read_text(None)


def run_main(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["language_model.py", *map(str, arguments)])
    language_model.main()


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read .*: No such file"), (b"", "is empty"), (b"abc", r"too short \(3 bytes\)")],
)
def test_an_unusable_file_gets_one_line(monkeypatch, tmp_path, content, message):
    path = tmp_path / "notes.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message) as stop:
        run_main(monkeypatch, path)
    assert str(path) in stop.value.code
    assert "\n" not in stop.value.code


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--steps 0", "--steps must be at least 1, not 0"),
        ("--processes 2", "go together"),
        ("--coordinator 127.0.0.1 --processes 2 --process-id 0", "must be HOST:PORT"),
        ("--coordinator 127.0.0.1:0 --processes 2 --process-id 2", "less than --processes"),
    ],
)
def test_bad_options(monkeypatch, capsys, arguments, message):
    monkeypatch.delattr(jax.distributed, "initialize")  # Nothing may try to connect.
    with pytest.raises(SystemExit):
        run_main(monkeypatch, *arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.optimize(False)
@pytest.mark.version_independent
def test_three_devices_share_a_batch_of_four_and_get_the_gradient_of_one(cpu):
    graph, state = nnx.split(language_model.LanguageModel(nnx.Rngs(0)))
    windows = TEXT[:36].reshape(9, 4)

    def run(devices):
        def step(state):
            model = nnx.merge(graph, state)
            return nnx.value_and_grad(language_model.bits_per_byte)(model, windows)

        with jax.set_mesh(make_mesh(AxisType.Auto, batch=devices)):
            compiled = jax.jit(step).lower(state).compile()
            return jax.tree.leaves(compiled(state)), exchanged(compiled.as_text())

    (expected, _), (found, sent) = run(1), run(3)
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6)
    assert set(sent) == {"all-reduce"}


@pytest.mark.parametrize("size", [language_model.MIN_BYTES, 12_345, 1_000_000])
def test_scoring_counts_each_held_out_byte_once_and_no_training_byte(size):
    training, validation, held_out = language_model.split_text(np.arange(size))
    np.testing.assert_array_equal(np.concatenate([training, validation, held_out]), np.arange(size))
    scored = language_model.scoring_windows(held_out)[1:].T.ravel()
    np.testing.assert_array_equal(scored, held_out[1 : len(scored) + 1])
    assert len(held_out) - len(scored) <= language_model.SCORING_WINDOW


def test_bigram_scores_a_known_source_at_its_entropy():
    # Each byte is the one before it plus 0, 1, 2 or 3: two bits.
    text = np.random.default_rng(0).integers(4, size=500_000).cumsum().astype(np.uint8)
    training, _, held_out = language_model.split_text(text)
    bits = language_model.bigram_bits_per_byte(training, language_model.scoring_windows(held_out))
    assert bits == pytest.approx(2, abs=0.01)


def test_bigram_scores_unseen_bytes_finitely():
    windows = np.full((2, 1), 255, np.uint8)
    bits = language_model.bigram_bits_per_byte(np.zeros(769, np.uint8), windows)
    assert bits == pytest.approx(np.log2(768 + 256))


def test_the_sample_holds_no_control_characters():
    text = np.frombuffer(b"\x1b[2Ja\x00b\r\n\tc\x07", np.uint8)
    assert language_model.printable(text) == "[2Jab\n\tc"
