"""A pytest plugin that fails a run unless its tests call every CPU kernel on each of its types.

.ci/arm has time for only some of the tests, and this keeps its choice complete.
"""

import jax
import pytest

from jaxops._simd import library, loading

TYPES = dict.fromkeys(loading._KERNELS, library.FLOATS) | {
    "sequence_softmax": ("float32",),
    "sparse_softmax": ("float32",),
    "top_k": (*library.FLOATS, "int16", "int32", "uint16", "uint32"),
}
called = set()  # Of (FFI target, type of an operand).


@pytest.fixture(autouse=True)
def record_calls(monkeypatch):
    ffi_call = jax.ffi.ffi_call

    def recording(target, *args, **kwargs):
        def call(*operands, **attributes):
            called.update((target, x.dtype.name) for x in operands if x.size)
            return ffi_call(target, *args, **kwargs)(*operands, **attributes)

        return call

    monkeypatch.setattr(jax.ffi, "ffi_call", recording)


def pytest_testnodedown(node):
    called.update(getattr(node, "workeroutput", {}).get("called", ()))  # A crash leaves none.


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["called"] = list(called)
        return
    missing = [
        f"{kernel} on {dtype}"
        for kernel, dtypes in TYPES.items()
        for dtype in dtypes
        if (library.target(kernel, "baseline"), dtype) not in called
    ]
    if missing:
        session.shouldfail = f"No test called {', '.join(missing)}."
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
