"""The measured tables: which sizes an entry speaks for, and what a damaged file costs."""

import json
import pathlib
import warnings

import numpy as np
import pytest

from jaxops._dispatch import table
from jaxops._dispatch.table import Entry, Measurement

KIND = "NVIDIA H100 of the tests"
LONG, SHORT = {"chunk": 8, "weight_registers": 160}, {"chunk": 4, "weight_registers": 160}
ENTRIES = [
    Entry("float16", 128, 32, 256, LONG, 1.0, 9.0),
    Entry("float16", 128, 256, 8, SHORT, 1.0, 2.0),
    Entry("float16", 128, 1024, 16, LONG, 2.0, 1.0),
    Entry("float16", 256, 256, 8, None, None, None),
]
PROBLEM = {"dtype": "float16", "rows": 64, "k": 32, "largest": True}
MEASUREMENTS = [
    Measurement(PROBLEM, 1.0, 2.0),
    Measurement(PROBLEM | {"k": 8}, 1.0, 1.0),
    Measurement(PROBLEM | {"rows": 1024}, 3.0, 4.0),
    Measurement(PROBLEM | {"dtype": "float32"}, None, None),
]


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(table, "_SHIPPED", tmp_path / "shipped")
    table._entries.cache_clear()
    yield table.user_path(KIND)
    table._entries.cache_clear()


def look_up(kind=KIND, **sizes):
    sizes = {"dtype": "float16", "hidden": 100, "batch": 20, "steps": 300, **sizes}
    return table.lookup_lstm(kind, **sizes)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({}, LONG),
        ({"hidden": 128, "batch": 32, "steps": 256}, LONG),
        ({"steps": 255}, SHORT),
        ({"batch": 33}, SHORT),
        ({"batch": 257}, "XLA was measured to be faster"),
        ({"hidden": 129}, "failed its checks"),
        ({"steps": 7}, "not been measured at these sizes"),
        ({"batch": 1025}, "not been measured at these sizes"),
        ({"hidden": 257}, "not been measured at these sizes"),
        ({"dtype": "float32"}, "not been measured at these sizes"),
    ],
)
def test_the_nearest_entry_that_covers_a_size_decides(path, sizes, expected):
    table.update(path, KIND, {"lstm": ENTRIES})
    found = look_up(**sizes)
    assert expected in found if isinstance(expected, str) else found == expected


def reason_against(**changes):
    problem = PROBLEM | {"dtype": np.dtype("float16")} | changes
    return table.reason_against(KIND, "top_k", problem, streamed=["rows"])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, None),
        ({"k": 17}, None),  # On a linear scale, 8 would be nearer.
        ({"k": 15}, "XLA was measured to be faster"),
        ({"k": 8, "rows": 1024}, None),
        ({"k": 128}, None),
        ({"k": 129}, "not been measured at these sizes"),
        ({"rows": 16}, None),
        ({"rows": 15}, "not been measured at these sizes"),
        ({"rows": 2**40}, None),
        ({"dtype": "float32"}, "failed its checks"),
        ({"dtype": "float64"}, "not been measured at these sizes"),
        ({"largest": False}, "not been measured at these sizes"),
        ({"width": 3}, "not been measured at these sizes"),
    ],
)
def test_the_nearest_measurement_decides_within_reach(path, changes, expected):
    table.update(path, KIND, {"top_k": MEASUREMENTS})
    found = reason_against(**changes)
    assert expected in found if expected else found is None


def test_a_kernel_that_prevents_a_fusion_must_win_by_a_margin(path):
    table.update(path, KIND, {"top_k": [table.Measurement(PROBLEM, 1.0, 2.0)]})
    assert table.reason_against(KIND, "top_k", PROBLEM, margin=1.9) is None
    assert "nearly as fast" in table.reason_against(KIND, "top_k", PROBLEM, margin=2.1)


def test_a_list_that_the_user_lacks_is_the_shipped_one(path):
    table.update(path, KIND, {"lstm": ENTRIES[1:]})
    assert "run `python -m jaxops tune`" in reason_against()
    table.update(table._SHIPPED / path.name, KIND, {"lstm": ENTRIES, "top_k": MEASUREMENTS})
    assert (look_up(), reason_against()) == (SHORT, None)


def test_an_update_keeps_the_other_lists(path):
    table.update(path, KIND, {"lstm": ENTRIES, "top_k": MEASUREMENTS[:1]})
    table.update(path, KIND, {"top_k": MEASUREMENTS[1:]})
    assert table.read(path) == {"lstm": ENTRIES, "top_k": MEASUREMENTS[1:]}


def test_version_1_keeps_opening(path):
    path.parent.mkdir()
    path.write_text(
        """{"version": 1, "device": "NVIDIA H100 of the tests", "jax": "0.11.2", "lstm": [
        {"dtype": "float16", "hidden": 128, "batch": 32, "steps": 256,
         "config": {"chunk": 8, "weight_registers": 160}, "kernel_ms": 1.0, "xla_ms": 9.0}]}"""
    )
    assert table.read(path) == {"lstm": ENTRIES[:1]}
    assert look_up() == LONG


def test_version_1_keeps_opening_with_a_list_for_another_kernel(path):
    path.parent.mkdir()
    path.write_text(
        """{"version": 1, "device": "NVIDIA H100 of the tests", "jax": "0.11.2", "top_k": [
        {"problem": {"dtype": "float16", "rows": 64, "k": 32, "largest": true},
         "kernel_ms": 1.0, "xla_ms": 2.0}]}"""
    )
    assert table.read(path) == {"top_k": MEASUREMENTS[:1]}


def test_the_users_table_replaces_the_shipped_one(path):
    table.update(table._SHIPPED / path.name, KIND, {"lstm": ENTRIES[:1]})
    assert look_up() == LONG
    table.update(path, KIND, {"lstm": ENTRIES[1:]})
    assert look_up() == SHORT


def test_each_shipped_table_opens_and_is_named_for_its_card():
    for shipped in pathlib.Path(table.__file__).with_name("tables").glob("*.json"):
        assert all(table.read(shipped).values())
        assert table.user_path(json.loads(shipped.read_text())["device"]).name == shipped.name


def test_a_table_saved_by_a_windows_editor_opens(path):
    table.update(path, KIND, {"lstm": ENTRIES})
    path.write_text(path.read_text().replace("\n", "\r\n"), encoding="utf-8-sig")
    assert table.read(path) == {"lstm": ENTRIES}


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff\x00\x80",
        b"[]",
        b'{"version": 1, "lstm": [{"dtype": "flo',
        b'{"version": 2, "lstm": []}',
        b'{"lstm": []}',
        b'{"version": 1}',
        b'{"version": 1, "lstm": [], "top_k": 3}',
        b'{"version": 1, "top_k": [{"problem": {"k": 3}, "kernel_ms": 1, "xla_ms": 2}]}',
        b'{"version": 1, "top_k": [{"problem": {"dtype": ""}, "kernel_ms": NaN, "xla_ms": 2}]}',
        json.dumps({"version": 1, "lstm": [ENTRIES[0]._replace(batch="32")._asdict()]}).encode(),
        json.dumps({"version": 1, "lstm": [ENTRIES[0]._replace(config={})._asdict()]}).encode(),
    ],
)
def test_a_damaged_table_is_ignored_with_one_warning(path, damage):
    table.update(table._SHIPPED / path.name, KIND, {"lstm": ENTRIES})
    path.parent.mkdir()
    path.write_bytes(damage)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert look_up() == look_up() == LONG
    (warning,) = caught
    assert str(path) in str(warning.message)


def test_an_interrupted_write_leaves_the_old_table(path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    table.update(path, KIND, {"lstm": ENTRIES})
    monkeypatch.setattr(pathlib.Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        table.update(path, KIND, {"lstm": []})
    assert table.read(path) == {"lstm": ENTRIES}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(("kind", "lines"), [(KIND, 1), ("NVIDIA A100-SXM4-80GB", 0)])
def test_with_no_table_only_a_card_that_can_be_tuned_hears_of_it(caplog, kind, lines):
    assert "has not been measured" in look_up(kind)
    look_up(kind, batch=3)
    assert caplog.text.count("python -m jaxops tune") == lines
