"""Settings for all the tests, and the fixture that runs a test on each implementation."""

import contextlib
import gc
import os
import re
import types
import warnings

# The size of XLA's thread pool, read when JAX starts. The CPU kernels form their teams from it, so
# this tests large teams on any machine. Pallas's interpreter needs a thread for each warpgroup.
os.environ.setdefault("PJRT_NPROC", "48")

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)  # For the sharding tests. A GPU stays the default.

# Lowering would turn the Python stack of every operation into a source location.
jax.config.update("jax_traceback_in_locations_limit", 0)

# Importing and tracing make millions of objects that live on, and each collection visits them.
gc.set_threshold(100_000, 20, 100)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, print_blob=True
)
hypothesis.settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption(
        "--no-simd",
        action="store_true",
        help="skip the tests of the SIMD kernel, for an install made without a C++ compiler",
    )
    parser.addoption(
        "--version-dependent",
        action="store_true",
        help="leave out the tests marked version_independent, for a run on a second jax",
    )


def pytest_configure(config):
    if config.getoption("--no-simd"):
        config.addinivalue_line("filterwarnings", "ignore:jaxops runs on XLA")


def depends_on_versions(item):
    mark = item.get_closest_marker("version_independent")
    if mark is None:
        return True
    return "except_for" in mark.kwargs and bool(re.search(mark.kwargs["except_for"], item.name))


def pytest_collection_modifyitems(config, items):
    if config.getoption("--version-dependent"):
        config.hook.pytest_deselected(items=[i for i in items if not depends_on_versions(i)])
        items[:] = filter(depends_on_versions, items)
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


def pytest_runtest_logfinish():
    """What outlives a test is mostly JAX's caches, which no later collection need visit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def optimization(request):
    """Follow the nearest `optimize` mark. With none, XLA compiles as it does for users."""
    from tests.support.programs import quick_compiles

    mark = request.node.get_closest_marker("optimize")
    with quick_compiles() if mark and not mark.args[0] else contextlib.nullcontext():
        yield


@pytest.fixture
def cpu():
    """Make the CPU the default device, even beside a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def as_for_a_gpu(monkeypatch, cpu):
    """Trace what a GPU would get, and run it here. A mesh still names its own device."""
    gpu = types.SimpleNamespace(platform="gpu", device_kind="Unmeasured")
    monkeypatch.setattr("jaxops._dispatch.target._find_device", lambda _: gpu)


@pytest.fixture
def ocp():
    """Orbax, excused for using a name that jax 0.12.1 has deprecated."""
    warnings.filterwarnings("ignore", "jax.sharding.SingleDeviceSharding", DeprecationWarning)
    import orbax.checkpoint

    return orbax.checkpoint


@pytest.fixture
def simd(request, cpu):
    """Require the SIMD kernel. A build that failed must not pass for a green run."""
    from jaxops._simd import library

    if request.config.getoption("--no-simd"):
        pytest.skip("--no-simd was given")
    if reason := library.unavailable():
        pytest.fail(f"{reason}. If that is expected, pass --no-simd.", pytrace=False)


@pytest.fixture(params=["xla", "simd"])
def implementation(request, cpu):
    """Each implementation that runs on a CPU. tests/gpu has the others."""
    if request.param == "simd":
        request.getfixturevalue("simd")
    return request.param
