"""The voice detector, against its makers' ONNX model and a conversation with labelled speech.

The recording and its labels are the sample in pyannote.audio (MIT), fetched from its wheel.
"""

import os
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import soundfile
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from examples import voice_activity
from examples.downloads import from_wheel
from examples.voice_activity import CHUNK, CONTEXT, FRAME, RATE, speech_probabilities


@pytest.fixture(scope="module")
def sample():
    return from_wheel("pyannote.audio", "4.2.0", "pyannote/audio/sample")


@pytest.fixture(scope="module")
def silero():
    return from_wheel("silero-vad", "6.3", "silero_vad/data")


@pytest.fixture(scope="module")
def speech(sample):
    samples, rate = soundfile.read(sample / "sample.wav", dtype="float32")
    assert rate == RATE
    return samples


@pytest.fixture(scope="module")
def model():
    return voice_activity.load_model(None)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["voice_activity.py", *map(str, arguments)])
        voice_activity.main()
        return capsys.readouterr().out

    return run


def intervals(output):
    return np.array(re.findall(r"([\d.]+) s to +([\d.]+) s", output), float)


def test_the_script_finds_the_labelled_speech(sample):
    command = [sys.executable, voice_activity.__file__, sample / "sample.wav"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"Listening .* 100%", result.stderr)
    assert re.search(r"Speech: 22\.\d\d s of 30.00 s\n$", result.stdout)

    def covered(starts, ends):
        times = np.arange(0, 30, 0.01)[:, None]
        return ((starts <= times) & (times < ends)).any(axis=1)

    starts, durations = np.loadtxt(sample / "sample.rttm", usecols=(3, 4), unpack=True)
    assert (
        np.mean(covered(*intervals(result.stdout).T) == covered(starts, starts + durations)) > 0.98
    )


@pytest.mark.parametrize("length", [FRAME, CHUNK, CHUNK + 1, None])
def test_matches_the_makers_onnx_model(length, model, speech, silero):
    speech = speech[:length]
    padded = np.pad(speech, (CONTEXT, -len(speech) % FRAME))
    frames = sliding_window_view(padded, CONTEXT + FRAME)[::FRAME].copy()
    zeros = np.zeros((1, 1, 128), np.float32)
    session = onnxruntime.InferenceSession(silero / "silero_vad_16k_sequence.onnx")
    expected, _, _ = session.run(None, {"input": frames, "h": zeros, "c": zeros})
    actual = speech_probabilities(model, [speech])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, strict=True)


def test_chunk_by_chunk_equals_one_call(model, speech):
    speech = speech[: len(speech) // FRAME * FRAME]
    state = voice_activity.initial_state(model)
    _, expected = voice_activity.detect(model, state, speech)
    blocks = np.split(speech, [1, 1, 700, 2 * CHUNK + 900])
    np.testing.assert_allclose(speech_probabilities(model, blocks), expected, rtol=0, atol=1e-5)

    live = []
    for frame in speech.reshape(-1, FRAME):
        state, probability = voice_activity.detect(model, state, frame)
        live.append(probability.item())
    np.testing.assert_allclose(live, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "gains"),
    [
        ("phone.wav", 8000, "ULAW", [1]),
        ("bytes.wav", 11_025, "PCM_U8", [1]),
        ("right only.wav", 22_050, "PCM_32", [0, 1]),
        ("disc.wav", 44_100, "PCM_16", [1, 1]),
        ("studio.WAV", 48_000, "PCM_24", [1, 0.5]),
        ("float.wav", 96_000, "FLOAT", [1]),
        ("packed.flac", 32_000, "PCM_16", [1, 1]),
    ],
)
def test_rates_formats_and_channels(name, rate, subtype, gains, speech, run, tmp_path):
    loud = speech[: 20 * RATE] / np.abs(speech).max() * 0.9  # Or eight bits would lose most of it.
    soundfile.write(
        tmp_path / name, np.outer(soxr.resample(loud, RATE, rate), gains), rate, subtype
    )
    output = run(tmp_path / name)
    labelled = [(6.69, 7.12), (7.55, 17.92), (18.05, 20)]
    np.testing.assert_allclose(intervals(output), labelled, rtol=0, atol=0.15)
    assert output.endswith("of 20.00 s\n")


def test_intervals_bridge_short_pauses_and_leave_out_clicks():
    runs = [(0.4, 5), (0.9, 5), (0.4, 5), (0.1, 3), (0.9, 2), (0.1, 4), (0.9, 7), (0, 4), (0.6, 10)]
    probabilities = np.repeat(*zip(*runs, strict=True))
    actual = voice_activity.spoken_intervals(probabilities, seconds=1.43)
    np.testing.assert_allclose(actual, [(5 * 0.032, 20 * 0.032), (35 * 0.032, 1.43)])


def test_silence_in_a_wav_from_a_pipe_which_does_not_know_its_length(run, tmp_path):
    path = tmp_path / "piped.wav"
    soundfile.write(path, np.zeros(RATE), RATE)
    data = path.read_bytes()
    path.write_bytes(data[:40] + (0x7FFFF000).to_bytes(4, "little") + data[44:])
    assert run(path) == "Speech: 0.00 s of 1.00 s\n"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.wav", lambda data: b"", "a.wav is empty"),
        ("a.wav", lambda data: b"Some notes.\n" * 9, "a.wav is not audio"),
        ("a.wav", lambda data: data[:20], "a.wav is not audio .* Malformed"),
        ("a.wav", lambda data: data[:1044], "truncated: it has 1000 of its 960000 bytes"),
        *(
            (f"a.{kind}", lambda data: data[:9999], "truncated")
            for kind in ("flac", "mp3", "rf64", "w64", "au", "ogg")
        ),
    ],
)
def test_a_damaged_file_is_named(name, damage, message, speech, run, tmp_path):
    path = tmp_path / name
    soundfile.write(path, speech, RATE)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SystemExit, match=message):
        run(path)


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (np.zeros(0), RATE, "too short: its 0 samples"),
        (np.zeros(1500), 48_000, "too short: its 1500 samples"),
        (np.zeros(RATE), 16, "rate of 16 Hz"),
        (np.full(RATE, np.nan), RATE, "a sample of nan"),
        (np.full(RATE, -32768.0), RATE, "a sample of 32768.0, where full scale is 1"),
    ],
)
def test_unusable_sound_is_named(samples, rate, message, run, tmp_path):
    soundfile.write(tmp_path / "a.wav", samples, rate, "FLOAT")
    with pytest.raises(SystemExit, match=message):
        run(tmp_path / "a.wav")


def test_a_pipe_is_named(run):
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"), os.fdopen(writing, "wb", buffering=0) as pipe:
        pipe.write(b"RIFF")
        with pytest.raises(SystemExit, match="is a pipe"):
            run(f"/dev/fd/{reading}")


def test_missing_files_and_wrong_weights_are_named(run, sample, silero, tmp_path):
    wav, weights = sample / "sample.wav", silero / "silero_vad_16k.safetensors"
    other = safetensors.numpy.load_file(weights) | {"conv2.bias": np.zeros(1, np.float32)}
    safetensors.numpy.save_file(other, tmp_path / "other")
    (tmp_path / "cut").write_bytes(weights.read_bytes()[:100_000])
    for arguments, message in [
        ([tmp_path / "none.wav"], "Cannot read .*none.wav: No such file"),
        ([tmp_path], "Is a directory"),
        ([wav, "--weights", tmp_path / "none"], "Cannot read .*none: No such file"),
        ([wav, "--weights", silero / "silero_vad.onnx"], "onnx is not a safetensors file"),
        ([wav, "--weights", tmp_path / "cut"], "cut is not a safetensors file .* incomplete"),
        ([wav, "--weights", tmp_path / "other"], r"it has no conv2.bias \[64\]"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(*arguments)


def test_with_no_network_it_asks_for_the_weights(run, sample, silero, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(SystemExit, match=r"pass --weights FILE\. pip could not download silero"):
        run(sample / "sample.wav")
    assert "Speech: 22." in run(
        sample / "sample.wav", "--weights", next(silero.glob("*.safetensors"))
    )
