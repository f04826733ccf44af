"""Finding, checking and registering the CPU kernels, and what a user hears when that fails."""

import functools
import pickle
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import serialize_executable

import jaxops
from jaxops.__main__ import main
from jaxops._dispatch import plan
from jaxops._simd import library, loading, sources
from tests.support.processes import run_python
from tests.support.programs import quick_jit

pytestmark = pytest.mark.usefixtures("cpu")

PACKAGE = Path(jaxops.__file__).parent
WEIGHTS = jaxops.LSTMWeights(*(np.ones(shape, np.float32) for shape in [(1, 4), (1, 4), 4]))
X, TABLE, IDS = np.ones((2, 3, 1), np.float32), np.ones((5, 4), np.float32), np.int32([[1, 3]])

NO_COMPILER = """\
*** Configuring CMake...
CMake Error at CMakeLists.txt:2 (project):
  No CMAKE_CXX_COMPILER could be
  found.

-- Configuring incomplete, errors occurred!
"""
COMPILE_ERROR = """\
FAILED: team.cc.o
c++ -Werror -o team.cc.o -c team.cc
team.cc:5:10: fatal error: bit: No such file or directory
rows.cc:1:1: error: a later one
"""
LINK_ERROR = "ld: warning: harmless\nld: cannot find -lm\ncollect2: error: ld returned 1\n"


def forget(monkeypatch, module, name):
    """Give a cached function an empty cache, for this test."""
    monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))


@pytest.fixture
def look_in(monkeypatch):
    """Start over, as a process that has only these folders of libraries."""

    def look_in(*folders):
        monkeypatch.setattr(loading, "_folders", lambda: folders)
        for cached in (loading, "find"), (loading, "register"), (plan, "_warn_once"):
            forget(monkeypatch, *cached)

    return look_in


@pytest.fixture
def no_traces():
    """A trace holds its choice of implementation, so none may cross into or out of this test."""
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def built(simd):
    """The folder of the libraries that work."""
    return loading.find().folder


def altered(built, folder, old, new, width="baseline"):
    """A copy of the libraries, with other bytes in one."""
    file = loading.path(shutil.copytree(built, folder), width)
    assert old.encode() in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))
    return folder


def warned(function, *args, **options):
    """The warnings from tracing and lowering a call."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.jit(functools.partial(function, *args, **options)).lower()
    return [str(warning.message) for warning in caught]


def update_rows(**options):
    tx = optax.sgd(0.1)
    return jaxops.update_rows(tx, TABLE, tx.init(TABLE), IDS[0], TABLE[:2], **options)


def lookup_gradient():
    return jax.grad(lambda t: jaxops.embedding_lookup(t, IDS).sum())(TABLE.astype(jnp.bfloat16))


WITH_KERNELS = [
    functools.partial(jaxops.lstm, WEIGHTS, X),
    functools.partial(jaxops.top_k, TABLE, 2),
    functools.partial(jaxops.embedding_bag, TABLE, IDS),
    functools.partial(jaxops.sequence_softmax, TABLE[0], np.int32([0, 1, 4])),
    update_rows,
]


# With no library.


def test_only_the_first_call_that_wants_a_kernel_warns(look_in, no_traces):
    look_in()
    for call in WITH_KERNELS:
        assert not warned(call, implementation="xla")
    with jax.enable_x64():
        assert not warned(jaxops.top_k, TABLE.astype(np.float64), 2)
    assert not warned(jaxops.lstm, WEIGHTS, X, activation_fn=jnp.sort)
    assert not warned(jaxops.lstm, WEIGHTS, X[:, :1])
    assert not warned(jaxops.embedding_lookup, TABLE.astype(jnp.bfloat16), IDS)

    (warning,) = warned(lookup_gradient)
    assert warning.endswith(library.unavailable())
    for call in WITH_KERNELS:
        assert not warned(call)

    jax.clear_caches()
    for call in WITH_KERNELS:
        look_in()
        assert warned(call) == [warning]
    look_in()
    assert not warned(lambda: main(["info"]))  # It prints the cause itself.


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (NO_COMPILER, "No CMAKE_CXX_COMPILER could be found."),
        (COMPILE_ERROR, "team.cc:5:10: fatal error: bit: No such file or directory"),
        (LINK_ERROR, "ld: cannot find -lm"),
        ("Killed\n", "Killed"),
    ],
    ids=["no compiler", "compiler", "linker", "unknown"],
)
def test_the_cause_of_a_failed_build_is_its_first_error(log, cause, look_in, tmp_path):
    (tmp_path / "failed-build.log").write_text(log)
    look_in(tmp_path)
    assert f"'{cause}' (see {tmp_path / 'failed-build.log'})" in library.unavailable()


def test_on_windows_the_cause_is_not_a_build_to_mend(look_in, monkeypatch, tmp_path):
    (tmp_path / "failed-build.log").write_text(NO_COMPILER)
    look_in(tmp_path)
    monkeypatch.setattr(sys, "platform", "win32")
    assert loading.find() == "the C++ kernels do not support Windows; use WSL to get them"


def test_a_file_that_is_no_library(look_in, tmp_path):
    loading.path(tmp_path, "baseline").write_text("not a library")
    look_in(tmp_path)
    assert re.match(r"the C\+\+ kernels did not load \(.*libjaxops_baseline", library.unavailable())


AFTER_A_FAILED_BUILD = """
import importlib.metadata, warnings
importlib.metadata.distributions = lambda **_: []  # Hide any installed copy of the library.

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", UserWarning)
    import jaxops, jaxops.__main__, numpy as np

    assert not caught, caught[0]
    weights = jaxops.LSTMWeights(np.ones((1, 4)), np.ones((1, 4)), np.ones(4))
    x = np.ones((2, 3, 1))
    assert jaxops.lstm(weights, x)[1].any()
    (choice,) = jaxops.explain(jaxops.lstm, weights, x[:1])
(warning,) = caught
assert choice.implementation == "xla" and str(warning.message).endswith(choice.reason)
try:
    jaxops.lstm(weights, x, implementation="simd")
except ValueError as error:
    assert choice.reason in str(error), error
else:
    raise AssertionError("forcing the kernel raised nothing")
jaxops.__main__.main(["info"])
print(choice.reason)
"""


@pytest.mark.version_independent
def test_after_a_failed_build_xla_runs_and_every_message_gives_the_cause(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "jaxops", ignore=shutil.ignore_patterns("lib"))
    (tmp_path / "jaxops/_simd/lib").mkdir()
    (tmp_path / "jaxops/_simd/lib/failed-build.log").write_text(COMPILE_ERROR)
    *info, reason = run_python(AFTER_A_FAILED_BUILD, tmp_path).splitlines()
    assert "fatal error: bit: No such file" in reason
    assert f"SIMD kernel  unavailable: {reason}" in info


def test_a_backend_that_cannot_start_is_named_as_the_cause(simd, monkeypatch, capsys):
    def fail(backend=None):
        raise RuntimeError("Unable to initialize backend 'tpu'")

    with monkeypatch.context() as patch:
        patch.setattr(jax, "devices", fail)
        assert main(["info"]) == 1
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line.endswith("cannot start its CPU backend: Unable to initialize backend 'tpu'")
    assert library.unavailable() is None


# With a stale library.


def test_the_hash_changes_with_the_cpp_and_nothing_else(tmp_path):
    folder = shutil.copytree(PACKAGE / "_simd/src", tmp_path / "src")
    digest = functools.partial(sources.digest.__wrapped__, folder)
    for file in folder.rglob("*.*"):
        file.write_bytes(file.read_text("utf-8").replace("\n", "\r\n").encode())
    for stray in "rows.py", "rows.cc~", "._rows.cc":
        (folder / stray).write_text("stray")
    seen = [digest()]
    assert seen == [sources.digest()]

    for name in "recurrent/loop.cc", "vector.h":
        (folder / name).write_bytes((folder / name).read_bytes() + b";")
        seen.append(digest())
    assert len(set(seen)) == 3


@pytest.mark.parametrize("age", ["other sources", "one stale width", "before the hash"])
def test_a_stale_library_is_declined_and_hides_no_other(age, built, look_in, tmp_path):
    change = {
        "other sources": (sources.digest(), "0" * 12),
        "one stale width": (sources.digest(), "0" * 12, library.widths()[0]),
        "before the hash": ("jaxops_source_hash", "jaxops_another_one"),
    }
    stale = altered(built, tmp_path / "lib", *change[age])
    look_in(stale)
    reason = f"the C++ kernels in {stale} are from another version; install jaxops again"
    assert library.unavailable() == reason

    look_in(stale, built)
    assert library.unavailable() is None
    assert str(built) in library.describe()


def test_the_libraries_need_no_libstdcxx_and_export_none_of_it(built):
    def output(*command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    if sys.platform != "linux" or "/" not in output("c++", "-print-file-name=libstdc++.a"):
        pytest.skip("this compiler has no static libstdc++")
    for file in built.glob("*.so"):
        needed = re.findall(r"NEEDED +(\S+)", output("objdump", "-p", file))
        assert needed
        assert not [name for name in needed if name.startswith(("libstdc++", "libgcc"))]
        exported = re.findall(r" (\S+)\n", output("nm", "--dynamic", "--defined-only", file))
        assert {name.split("_")[0] for name in exported} == {"jaxops"}


# On import.

LOAD_AND_RUN = """
import pickle, jax, jaxops, numpy as np
from jax.experimental import serialize_executable

jax.config.update("jax_num_cpu_devices", 1)  # This raises once a backend has started.
with open({file!r}, "rb") as file:
    serialized, args, expected = pickle.load(file)
results = serialize_executable.deserialize_and_load(*serialized)(*args)
jax.tree.map(np.testing.assert_array_equal, results, expected)
"""


def test_a_process_that_only_imports_jaxops_runs_a_serialized_executable(simd, tmp_path):
    def every_kernel(x, table):
        simd = {"implementation": "simd"}
        tx = optax.sgd(0.1)
        return [
            jax.grad(lambda x: jaxops.lstm(WEIGHTS, x, **simd)[1].sum())(x),
            jaxops.top_k(table, 2, **simd)[1],
            jaxops.reduce_max(table, 0, **simd),
            jaxops.embedding_bag(table, IDS, **simd),
            jaxops.sequence_softmax(table[0], np.int32([0, 1, 4]), **simd),
            jaxops.softmax(jaxops.CSR(table[0], [0, 1, 0, 1], [0, 2, 4], (2, 2)), **simd).data,
            jaxops.update_rows(tx, table, tx.init(table), IDS[0], table[:2], **simd)[0],
        ]

    args = X, np.sin(np.arange(20, dtype=np.float32)).reshape(5, 4)
    compiled = quick_jit(every_kernel).lower(*args).compile()
    called = set(re.findall(r'custom_call_target="(jaxops_\w+)"', compiled.as_text()))
    assert called == {library.target(kernel, library.widths()[0]) for kernel in loading._KERNELS}
    assert all(name.endswith(sources.digest()) for name in called)

    file = tmp_path / "executable"
    saved = serialize_executable.serialize(compiled), args, jax.device_get(compiled(*args))
    file.write_bytes(pickle.dumps(saved))
    run_python(LOAD_AND_RUN.format(file=str(file)))


@pytest.mark.parametrize(
    ("jaxlib_is_ahead_by", "registers"),
    [
        ((0, 0), "on import"),
        ((0, 5), "on import"),
        ((0, 6), "later"),
        ((1, 0), "later"),
        (None, "later"),  # A jaxlib with no headers.
        ((0, -1), "never"),
    ],
    ids=str,
)
def test_import_registers_only_what_jaxlib_is_sure_to_accept(
    jaxlib_is_ahead_by, registers, built, look_in, monkeypatch, tmp_path
):
    baseline = loading.find().by_width["baseline"]
    if jaxlib_is_ahead_by:
        version = baseline.jaxops_ffi_major(), baseline.jaxops_ffi_minor()
        major, minor = np.add(version, jaxlib_is_ahead_by)
        header = tmp_path / "xla/ffi/api/c_api.h"
        header.parent.mkdir(parents=True)
        header.write_text(f"#define XLA_FFI_API_MAJOR {major}\n#define XLA_FFI_API_MINOR {minor}\n")
    registered = []
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *a, **_: registered.append(a))
    look_in(built)

    loading.register_early()
    assert bool(registered) == (registers == "on import")
    reason = library.unavailable()
    assert bool(registered) == (registers != "never")
    assert f"this jaxlib has {major}.{minor}" in reason if registers == "never" else not reason


def test_a_refusal_by_jaxlib_is_given_as_the_cause(built, look_in, monkeypatch):
    def refuse(*args, **options):
        raise jax.errors.JaxRuntimeError("the handler's API version is incompatible")

    monkeypatch.setattr(jax.ffi, "register_ffi_target", refuse)
    look_in(built)
    assert "the handler's API version is incompatible" in library.unavailable()


# Under XLA's cap on the instruction set.


@pytest.mark.parametrize("in_a_file", [False, True])
@pytest.mark.parametrize(
    ("flags", "widest"),
    [
        ("", "avx512"),
        ("--xla_cpu_max_isa=SSE4_2", "baseline"),
        ("--xla_cpu_max_isa=AVX", "baseline"),
        ("--xla_cpu_max_isa=avx2", "avx2"),
        ("--xla_cpu_max_isa=AVX512", "avx512"),
        ("--xla_cpu_max_isa=AMX", "avx512"),
        ("--xla_cpu_max_isa=SSE4.2", "avx512"),  # XLA ignores a name that it does not know.
        ("--xla_cpu_max_isa=AVX --xla_cpu_max_isa=", "avx512"),
        ('--xla_cpu_max_isa=AVX\n--xla_cpu_max_isa="AVX2" --xla_dump_to=a', "avx2"),
        (f"--xla_dump_to={'a' * 300} --xla_cpu_max_isa='AVX2'", "avx2"),
    ],
    ids=lambda text: text[-40:],
)
def test_the_cap_is_read_as_xla_reads_it(flags, widest, in_a_file, monkeypatch, tmp_path):
    every_width = loading.Libraries(tmp_path, dict.fromkeys(["avx512", "avx2", "baseline"]), True)
    monkeypatch.setattr(loading, "register", lambda: every_width)
    forget(monkeypatch, library, "_cap")
    (tmp_path / "flags").write_text(flags)
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags") if in_a_file else flags)
    assert library.widest().width == widest
    assert ("--xla_cpu_max_isa" in library.describe()) == (widest != "avx512")


CAP_AFTER_IMPORT = """
import os, jax, jaxops, numpy as np

os.environ["XLA_FLAGS"] = "--xla_cpu_max_isa=SSE4_2"
program = jax.jit(lambda x: jaxops.top_k(x, 1)).lower(np.float32([1, 2]))
assert program.compile()(np.float32([1, 2]))[0] == 2
print(program.as_text())
"""


@pytest.mark.version_independent
def test_a_cap_that_is_set_after_the_import_chooses_the_kernel(simd):
    assert "@jaxops_top_k_baseline" in run_python(CAP_AFTER_IMPORT)
