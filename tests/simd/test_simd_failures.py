"""What happens when the library is missing or broken, or when memory runs out."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxops

RUN_AN_LSTM = """
import importlib.metadata
import jaxops, numpy as np

importlib.metadata.distributions = lambda **_: []  # Hide any installed copy of the library.
weights = jaxops.LSTMWeights(np.ones((1, 4)), np.ones((1, 4)), np.ones(4))
x = np.ones((2, 3, 1))
assert jaxops.lstm(weights, x)[1].any()
(choice,) = jaxops.explain(jaxops.lstm, weights, x)
print(choice.implementation, choice.reason)
try:
    jaxops.lstm(weights, x, implementation="simd")
except ValueError as error:
    assert "implementation='simd' cannot run" in str(error) and choice.reason in str(error), error
else:
    raise AssertionError("forcing the kernel raised nothing")
"""

LOAD_AS_A_LATER_VERSION = """
from jaxops._simd import library

library._INTERFACE += 1
library.widths()
"""

RUN_OUT_OF_MEMORY = """
import resource
import jax, jax.numpy as jnp, jaxops

hidden = 4096  # The packed copy of the recurrent kernel takes 256 MiB.
gates = 4 * hidden
weights = jaxops.LSTMWeights(jnp.ones((1, gates)), jnp.zeros((hidden, gates)), jnp.zeros(gates))
x = jnp.ones((1, 2, 1))

def run():
    return jaxops.lstm(weights, x, implementation="simd")[1].block_until_ready()

expected = run()
with open("/proc/self/statm") as statm:
    in_use = int(statm.read().split()[0]) * resource.getpagesize()
limits = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27, limits[1]))
try:
    run()
except (jax.errors.JaxRuntimeError, ValueError) as error:
    print(error)
resource.setrlimit(resource.RLIMIT_AS, limits)
assert (run() == expected).all()
"""


def run_python(code, directory):
    command = [sys.executable, "-c", f"import os; os.environ['JAX_PLATFORMS'] = 'cpu'\n{code}"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("contents", "reason"), [(None, "were not built"), (b"not a library", "did not load")]
)
@pytest.mark.version_independent
def test_without_a_working_library_the_lstm_runs_on_xla_and_says_why(contents, reason, tmp_path):
    package = tmp_path / "jaxops"
    shutil.copytree(Path(jaxops.__file__).parent, package, ignore=shutil.ignore_patterns("lib"))
    if contents:
        (package / "_simd/lib").mkdir()
        (package / "_simd/lib/libjaxops_baseline.so").write_bytes(contents)
    assert run_python(RUN_AN_LSTM, tmp_path).startswith(f"xla the C++ kernels {reason}")


@pytest.mark.version_independent
def test_a_library_from_another_version_is_declined(simd):
    output = run_python(LOAD_AS_A_LATER_VERSION + RUN_AN_LSTM, Path(jaxops.__file__).parents[1])
    assert output.startswith("xla the C++ kernels in ")
    assert "from another version; install jaxops again" in output


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_a_failed_allocation_is_a_python_error_and_the_next_call_works(simd):
    output = run_python(RUN_OUT_OF_MEMORY, Path(jaxops.__file__).parents[1])
    assert "Out of memory for a jaxops kernel" in output
