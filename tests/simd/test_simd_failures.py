"""Failures inside a kernel, which reach Python through C++ exceptions."""

import sys

import jax
import numpy as np
import pytest

from jaxops._simd import library
from jaxops._simd.call import call
from tests.support.processes import run_python

RUN_OUT_OF_MEMORY = """
import resource
import jax, jax.numpy as jnp, jaxops

hidden = 4096  # The packed copy of the recurrent kernel takes 256 MiB.
gates = 4 * hidden
weights = jaxops.LSTMWeights(jnp.ones((1, gates)), jnp.zeros((hidden, gates)), jnp.zeros(gates))
x = jnp.ones((1, 11, 1))  # Fewer steps would not pack it.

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


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_a_failed_allocation_is_a_python_error_and_the_next_call_works(simd):
    output = run_python(RUN_OUT_OF_MEMORY)
    assert "Out of memory for a jaxops kernel" in output


def test_an_error_that_xlas_header_formats_reaches_python(simd):
    """It goes through the streams of the library's own libstdc++."""
    x = np.zeros((2, 5), np.float32)
    like = x, x.astype(np.int32)
    run = jax.jit(lambda x: call("top_k", library.widths()[0], like, x, {"largest": np.int32(1)}))
    with pytest.raises(jax.errors.JaxRuntimeError, match="Wrong scalar data type"):
        jax.block_until_ready(run(x))
