"""The measured tables: which sizes an entry applies to, when it is stale, and damaged files."""

import json
import pathlib
import warnings

import jax
import numpy as np
import pytest

from jaxops._dispatch import lookup, stamp, table
from jaxops._dispatch.lookup import Rule
from jaxops._dispatch.stamp import Stamp
from jaxops._dispatch.table import Entry, Tuned
from jaxops._ops.recurrent.gpu.offers import GPU_RULE
from tests.support import tables

pytestmark = pytest.mark.version_independent

KIND = "NVIDIA H100 of the tests"
LONG, SHORT = {"chunk": 8, "weight_registers": 160}, {"chunk": 4, "weight_registers": 160}


def lstm(steps, batch, hidden):
    sizes = {"steps": steps, "batch": batch, "hidden": hidden}
    return {"dtype": "float16", **sizes, "cell": ["plain", "with peepholes"]}


LSTM = [
    Entry(lstm(256, 32, 128), "passed", 1.0, 9.0, LONG),
    Entry(lstm(8, 256, 128), "passed", 1.0, 2.0, SHORT),
    Entry(lstm(16, 1024, 128), "passed", 2.0, 1.0, LONG),
    Entry(lstm(256, 32, 256), "failed"),
    Entry(lstm(256, 32, 512), "unfinished"),
]
PROBLEM = {"dtype": "float16", "rows": 64, "k": 32, "largest": True}
TOP_K = [
    Entry(PROBLEM, "passed", 1.0, 2.0),
    Entry(PROBLEM | {"k": 8}, "passed", 1.0, 1.0),
    Entry(PROBLEM | {"rows": 1024}, "passed", 3.0, 4.0),
    Entry(PROBLEM | {"dtype": "float32"}, "failed"),
]


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(table, "_SHIPPED", tmp_path / "shipped")
    lookup._advise.cache_clear()
    return table.user_path(KIND)


def ship(**lists):
    tables.write(KIND, table.shipped_path(KIND), **lists)


def entries(path):
    return {kernel: tuned.entries for kernel, tuned in table.read(path).items()}


def find_lstm(kind=KIND, **sizes):
    return lookup.find(kind, "recurrent", lstm(300, 20, 100) | {"cell": "plain"} | sizes, GPU_RULE)


def find_top_k(margin=1, **changes):
    problem = PROBLEM | {"dtype": np.dtype("float16")} | changes
    return lookup.find(KIND, "top_k", problem, Rule(streamed=["rows"], margin=margin))


def assert_found(found, expected):
    assert expected in found if isinstance(expected, str) else found == expected


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({}, LONG),
        ({"hidden": 128, "batch": 32, "steps": 256}, LONG),
        ({"hidden": 1, "batch": 1, "steps": 10**6}, LONG),
        ({"batch": 33, "steps": 10}, SHORT),
        ({"batch": 257, "steps": 256}, "XLA was measured to be faster"),
        ({"hidden": 129}, "failed its checks"),
        ({"hidden": 257}, "tuning did not finish"),
        ({"batch": 1025}, "not been measured for this type at these sizes"),
        ({"hidden": 513}, "not been measured for this type at these sizes"),
        ({"dtype": "float32"}, "not been measured for this type at these sizes"),
        ({"cell": "with peepholes"}, LONG),
        ({"cell": "peepholes"}, "has no entry for this cell"),
    ],
)
def test_an_entry_applies_to_no_larger_capped_size(sizes, expected):
    tables.write(KIND, lstm=LSTM)
    assert_found(find_lstm(**sizes), expected)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {}),
        ({"k": 17}, {}),  # On a linear scale, 8 would be nearer.
        ({"k": 15}, "XLA was measured to be faster"),
        ({"k": 8, "rows": 1024}, {}),
        ({"k": 128}, {}),
        ({"k": 129}, "not been measured"),
        ({"rows": 16}, {}),
        ({"rows": 15}, "not been measured"),
        ({"rows": 2**40}, {}),
        ({"dtype": "float32"}, "failed its checks"),
        ({"dtype": "float64"}, "not been measured"),
        ({"largest": False}, "not been measured"),
        ({"width": 3}, "not been measured"),
        ({"margin": 1.9}, {}),
        ({"margin": 2.1}, "nearly as fast"),
    ],
)
def test_the_nearest_entry_decides_within_reach(changes, expected):
    tables.write(KIND, top_k=TOP_K)
    assert_found(find_top_k(**changes), expected)


def test_each_cell_follows_its_own_entries():
    gru = Entry(lstm(256, 32, 128) | {"cell": ["gru"]}, "passed", 1.0, 2.0, SHORT)
    ship(gru=[gru])
    assert "only on request" in find_lstm()
    tables.write(KIND, lstm=LSTM)
    assert (find_lstm(), find_lstm(cell="gru")) == (LONG, SHORT)


def test_an_entry_whose_cell_is_a_number_applies_to_no_cell():
    tables.write(KIND, lstm=[LSTM[0]._replace(problem=LSTM[0].problem | {"cell": 3})])
    assert "not been measured" in find_lstm()


def test_the_users_list_comes_before_the_shipped_one():
    tables.write(KIND, lstm=LSTM[1:2])
    assert "run `python -m jaxops tune`" in find_top_k()
    ship(lstm=LSTM, top_k=TOP_K)
    assert (find_lstm(), find_top_k()) == (SHORT, {})


def test_an_update_keeps_the_other_lists(path):
    tables.write(KIND, lstm=LSTM, top_k=TOP_K[:1], from_a_later_jaxops=TOP_K)
    tables.write(KIND, top_k=TOP_K[1:])
    assert entries(path) == {"lstm": LSTM, "top_k": TOP_K[1:], "from_a_later_jaxops": TOP_K}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (Stamp(jax.__version__, "other files", "this program"), LONG),
        (Stamp(jax.__version__, "other files", "another program"), "the kernel has changed"),
        (tables.fresh_stamp()._replace(jax="0.1.2"), "measured with jax 0.1.2"),
    ],
)
def test_a_stale_list_turns_nothing_on(path, monkeypatch, written, expected):
    monkeypatch.setattr(stamp, "_program", lambda *_: "this program")
    table.update(path, KIND, {"lstm": Tuned(written, LSTM)})
    assert_found(find_lstm(), expected)
    if isinstance(expected, str):
        assert "run `python -m jaxops tune` again" in find_lstm()
        ship(lstm=LSTM[1:2])
        assert find_lstm() == SHORT


def test_a_list_for_a_kernel_that_no_longer_loads_is_stale(path):
    table.update(path, KIND, {"gone": Tuned(Stamp(jax.__version__, "old", "old"), TOP_K)})
    assert "no longer loads" in lookup.find(KIND, "gone", PROBLEM, Rule())


def without_cells(entry):
    return entry._replace(problem={k: x for k, x in entry.problem.items() if k != "cell"})


def test_a_list_from_before_the_entries_named_cells_opens_and_is_stale(path, monkeypatch):
    monkeypatch.setattr(stamp, "_program", lambda *_: "this program")
    old = Tuned(Stamp(jax.__version__, "old", "old"), list(map(without_cells, LSTM)))
    table.update(path, KIND, {"lstm": old})
    assert table.read(path) == {"lstm": old}
    assert "is stale, because the kernel has changed" in find_lstm()


VERSION_1 = f"""{{"version": 1, "device": "{KIND}", "jax": "{jax.__version__}", "lstm": [
  {{"dtype": "float16", "hidden": 128, "batch": 32, "steps": 256,
   "config": {{"chunk": 8, "weight_registers": 160}}, "kernel_ms": 1.0, "xla_ms": 9.0}},
  {{"dtype": "float16", "hidden": 256, "batch": 32, "steps": 256,
   "config": null, "kernel_ms": null, "xla_ms": null}}
], "top_k": [
  {{"problem": {json.dumps(PROBLEM)}, "kernel_ms": 1.0, "xla_ms": 2.0}}
]}}"""


@pytest.mark.filterwarnings("error")
def test_version_1_loads_every_entry_and_stays_stale_through_an_update(path):
    path.parent.mkdir()
    path.write_text(VERSION_1)
    for _ in range(2):
        assert entries(path)["lstm"] == [without_cells(LSTM[0]), without_cells(LSTM[3])]
        assert entries(path)["top_k"] == TOP_K[:1]
        for reason in find_lstm(), find_top_k():
            assert "is stale" in reason
            assert "run `python -m jaxops tune` again" in reason
        tables.write(KIND, sparse=[])


def version_2(**changes):
    entry = {"problem": PROBLEM, "status": "passed", "kernel_ms": 1, "xla_ms": 2, "config": {}}
    tuned = {"jax": "0.11.2", "source": "ab", "program": "cd", "entries": [entry | changes]}
    return json.dumps({"version": 2, "device": KIND, "kernels": {"top_k": tuned}})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_2_keeps_opening_however_an_editor_saved_it(path, encoding):
    path.parent.mkdir()
    path.write_text(version_2() + "\r\n", encoding)
    assert table.read(path) == {"top_k": Tuned(Stamp("0.11.2", "ab", "cd"), TOP_K[:1])}


def test_each_shipped_table_opens_and_is_named_for_its_card():
    ship(lstm=LSTM)  # So that there is one to check, even if the package has none.
    packaged = pathlib.Path(table.__file__).with_name("tables").glob("*.json")
    for shipped in table.shipped_path(KIND), *packaged:
        assert all(entries(shipped).values())
        assert table.user_path(json.loads(shipped.read_text())["device"]).name == shipped.name


@pytest.mark.parametrize(
    "damage",
    [
        "",
        "\xff\x00\x80",
        "[]",
        '{"lstm": []}',
        '{"version": 3, "kernels": {}}',
        '{"version": 2, "kernels": []}',
        '{"version": 2, "kernels": {"lstm": {"entries": []}}}',
        version_2()[:-9],
        version_2(problem={"k": 3}),
        version_2(problem=PROBLEM | {"cell": [3]}),
        version_2(kernel_ms=np.nan),
        version_2(status="fine"),
        version_2(config={"chunk": "8"}),
        '{"version": 1}',
        '{"version": 1, "lstm": [], "top_k": 3}',
        '{"version": 1, "lstm": [3]}',
        '{"version": 1, "lstm": [{"dtype": "float16"}]}',
    ],
    ids=range(17),
)
def test_a_damaged_table_is_ignored_with_one_warning(path, damage):
    ship(lstm=LSTM)
    path.parent.mkdir()
    path.write_text(damage, "latin-1")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert find_lstm() == find_lstm() == LONG
    (warning,) = caught
    assert str(path) in str(warning.message)


def test_an_interrupted_write_leaves_the_old_table(path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    tables.write(KIND, lstm=LSTM)
    monkeypatch.setattr(pathlib.Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tables.write(KIND, lstm=[])
    assert entries(path) == {"lstm": LSTM}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(("kind", "lines"), [(KIND, 1), ("NVIDIA A100-SXM4-80GB", 0)])
def test_with_no_table_only_a_card_that_can_be_tuned_hears_of_it(caplog, kind, lines):
    assert "has not been measured" in find_lstm(kind)
    find_lstm(kind, batch=3)
    assert caplog.text.count("python -m jaxops tune") == lines
