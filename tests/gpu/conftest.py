"""The Pallas kernels' tests. They run on the GPU if there is one, and else in the interpreter."""

import os
from contextlib import nullcontext

# The interpreter needs two threads for each warpgroup of a time loop. JAX's backend reads this when
# it starts, which is after pytest has loaded the conftest.py of each folder on its command line.
os.environ.setdefault("PJRT_NPROC", "48")

import jax
import pytest


class TooOld(pytest.File):
    """Stands in for a test file that this jax cannot even import."""

    def collect(self):
        pytest.skip(
            f"the Pallas kernels need jax 0.11.2 and Python 3.12, not jax {jax.__version__}"
        )


def pytest_pycollect_makemodule(module_path, parent):
    too_old = jax.__version_info__ < (0, 11, 2)
    return TooOld.from_parent(parent, path=module_path) if too_old else None


@pytest.fixture
def races(monkeypatch):
    """A function that says whether any interpreted launch so far has had a race."""
    from jax._src.pallas.mosaic_gpu.interpret import race_detection_state

    from tests.gpu import interpreter

    # Each launch has a detector of its own, and jax 0.11.2 only prints what it finds.
    detectors, detector = [], race_detection_state.GPURaceDetectionState
    initialize = detector.__init__

    def remember(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        detectors.append(self)

    def found():
        assert detectors, "nothing was interpreted"
        return any(detector.races_found for detector in detectors)

    monkeypatch.setattr(detector, "__init__", remember)
    with interpreter.without_waste() if jax.default_backend() == "cpu" else nullcontext():
        yield found


@pytest.fixture
def kernel(races):
    """The value of `implementation` that runs the Pallas kernel here."""
    if jax.default_backend() == "gpu":
        yield "pallas"
    else:
        yield "interpret"
        assert not races()
