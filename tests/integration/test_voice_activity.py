"""The voice detector, against its makers' ONNX model and a conversation with labelled speech.

The recording and its labels are the sample in pyannote.audio (MIT), fetched from its wheel.
"""

import io
import os
import re
import subprocess
import sys

import av
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view
from scipy.io import wavfile
from scipy.signal import resample_poly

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
    rate, samples = wavfile.read(sample / "sample.wav")
    assert (rate, samples.dtype) == (RATE, np.int16)
    return samples / np.float32(2**15)


@pytest.fixture(scope="module")
def loud(speech):
    """The first 20 seconds. Eight bits would lose most of the original."""
    return speech[: 20 * RATE] / np.abs(speech).max() * 0.9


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


LABELLED = [(6.69, 7.12), (7.55, 17.92), (18.05, 20)]


def encoded(samples, container, codec, rate=RATE, gains=(1,), muxer=None, **options):
    """The bytes of a file with one channel for each gain. The options are FFmpeg's."""
    channels = np.outer(resample_poly(samples, rate, RATE), gains).astype(np.float32)
    layout, file = f"{len(gains)}c", io.BytesIO()
    frame = av.AudioFrame.from_ndarray(channels.reshape(1, -1), "flt", layout)
    frame.rate, frame.pts = rate, 0
    with av.open(file, "w", container, container_options=muxer or {}) as output:
        stream = output.add_stream(codec, rate, options, layout=layout)
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def assert_all_is_heard(output, atol=0.15):
    np.testing.assert_allclose(intervals(output), LABELLED, rtol=0, atol=atol)
    assert float(output.split()[-2]) == pytest.approx(20, abs=atol)


def intervals(output):
    return np.array(re.findall(r"([\d.]+) s to +([\d.]+) s", output), float)


def test_the_script_finds_the_labelled_speech(sample):
    command = [sys.executable, voice_activity.__file__, sample / "sample.wav"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"Listening .* (\S+)/\1 kB", result.stderr)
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
    ("name", "rate", "codec", "gains"),
    [
        ("phone.wav", 8000, "pcm_mulaw", [1]),
        ("bytes.wav", 11_025, "pcm_u8", [1]),
        ("right only.wav", 22_050, "pcm_s32le", [0, 1]),
        ("disc.wav", 44_100, "pcm_s16le", [1, 1]),
        ("studio.WAV", 48_000, "pcm_s24le", [1, 0.5]),
        ("at 10:30.wav", 96_000, "pcm_f32le", [1]),
        ("array.wav", 16_000, "pcm_s16le", [1] * 8),
        ("packed.flac", 32_000, "flac", [1, 1]),
    ],
)
def test_rates_formats_and_channels(name, rate, codec, gains, loud, run, tmp_path):
    container = name.split(".")[-1].lower()
    if codec == "pcm_u8":  # Round down. Rounding to nearest would make the quiet speech silent.
        loud = loud - 2**-8
    (tmp_path / name).write_bytes(encoded(loud, container, codec, rate, gains))
    output = run(tmp_path / name)
    assert_all_is_heard(output)
    assert output.endswith("of 20.00 s\n")


def test_a_variable_rate_mp3_with_no_xing_frame(loud, run, tmp_path):
    # It starts with its largest frames, from which a reader would guess too short a length.
    bare = {"write_xing": "0", "id3v2_version": "0"}
    parts = zip(np.split(loud, [RATE]), ["128k", "32k"], strict=True)
    data = b"".join(encoded(x, "mp3", "mp3", 44_100, muxer=bare, b=bits) for x, bits in parts)
    (tmp_path / "a.mp3").write_bytes(data)
    with av.open(tmp_path / "a.mp3") as recording:
        assert recording.duration < 15 * av.time_base
    assert_all_is_heard(run(tmp_path / "a.mp3"), atol=0.2)


@pytest.mark.parametrize(
    ("container", "codec", "rates"),
    [
        ("ogg", "vorbis", [44_100, 44_100]),
        ("ogg", "libopus", [48_000, 48_000]),
        ("mp3", "mp3", [44_100, 22_050]),
    ],
)
def test_two_files_joined(container, codec, rates, loud, run, tmp_path):
    parts = [
        encoded(x, container, codec, rate, [1, 1], strict="experimental")
        for x, rate in zip(np.split(loud, [3 * RATE]), rates, strict=True)
    ]
    (tmp_path / "joined").write_bytes(b"".join(parts))
    assert_all_is_heard(run(tmp_path / "joined"), atol=0.2)


def test_ffmpeg_s_refusal_of_a_later_part_is_named(loud, run, tmp_path):
    parts = [encoded(loud[:RATE], "ogg", codec, 48_000) for codec in ("libopus", "flac")]
    (tmp_path / "a.ogg").write_bytes(b"".join(parts))
    with pytest.raises(SystemExit, match=r"a\.ogg cannot be read past 1\.0"):
        run(tmp_path / "a.ogg")


def test_tags_that_are_not_utf8(run, tmp_path):
    data = encoded(np.zeros(RATE), "wav", "pcm_s16le")
    assert b"Lavf" in data
    (tmp_path / "a.wav").write_bytes(data.replace(b"Lavf", "Café".encode("latin-1")))
    assert run(tmp_path / "a.wav") == "Speech: 0.00 s of 1.00 s\n"


def test_intervals_bridge_short_pauses_and_leave_out_clicks():
    runs = [(0.4, 5), (0.9, 5), (0.4, 5), (0.1, 3), (0.9, 2), (0.1, 4), (0.9, 7), (0, 4), (0.6, 10)]
    probabilities = np.repeat(*zip(*runs, strict=True))
    actual = voice_activity.spoken_intervals(probabilities, seconds=1.43)
    np.testing.assert_allclose(actual, [(5 * 0.032, 20 * 0.032), (35 * 0.032, 1.43)])


def test_silence_in_a_wav_from_a_pipe_which_does_not_know_its_length(run, tmp_path):
    path = tmp_path / "piped.wav"
    wavfile.write(path, RATE, np.zeros(RATE, np.int16))
    data = path.read_bytes()
    path.write_bytes(data[:40] + (0x7FFFF000).to_bytes(4, "little") + data[44:])
    assert run(path) == "Speech: 0.00 s of 1.00 s\n"


@pytest.mark.parametrize("data", [b"", b"Some notes.\n" * 99, b"RIFF\0\0\0\0WAVEfmt "], ids=len)
@pytest.mark.parametrize("name", ["a.wav", "a.txt"])
def test_a_file_that_is_not_audio_is_named(name, data, run, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(SystemExit, match=f"{name} is not audio"):
        run(tmp_path / name)


def test_a_cut_file_is_read_as_far_as_it_goes(loud, tmp_path, capsys):
    data = encoded(loud, "flac", "flac")
    (tmp_path / "a.flac").write_bytes(data[: len(data) // 2])
    samples = np.concatenate(list(voice_activity.read_blocks(tmp_path / "a.flac")))
    assert 5 * RATE < len(samples) < 15 * RATE
    np.testing.assert_allclose(samples, loud[: len(samples)], rtol=0, atol=1e-4)
    assert f"not sound, first at {len(samples) / RATE:.2f} s" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (np.zeros(0), RATE, "too short: it has 0 ms"),
        (np.zeros(1500), 48_000, "too short: it has 31 ms"),
        (np.zeros(RATE), 16, "rate of 16 Hz"),
        (np.full(RATE, np.nan), RATE, "a sample of nan"),
        (np.full(RATE, -32768.0), RATE, "a sample of 32768, where full scale is 1"),
    ],
)
def test_unusable_sound_is_named(samples, rate, message, run, tmp_path):
    wavfile.write(tmp_path / "a.wav", rate, samples.astype(np.float32))
    with pytest.raises(SystemExit, match=message):
        run(tmp_path / "a.wav")


def test_a_pipe(run):
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as pipe:
        pipe.write(encoded(np.zeros(RATE), "wav", "pcm_s16le"))
    with os.fdopen(reading, "rb"):
        assert run(f"/dev/fd/{reading}") == "Speech: 0.00 s of 1.00 s\n"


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
