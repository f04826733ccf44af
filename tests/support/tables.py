"""Tuning tables for tests of what dispatch does with them."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._dispatch import lookup, stamp, table
from jaxops._ops.dense.activations import IN_KERNELS
from jaxops._ops.recurrent.gpu.offers import GPU_RULE


def fresh_stamp(kernel="lstm"):
    """While the sources match, the program's hash, which takes seconds, is never read."""
    activations = IN_KERNELS if kernel in (*GPU_RULE.lists, "batch_fc") else ()
    builders = GPU_RULE.builders if kernel in GPU_RULE.lists else ()
    return stamp.Stamp(jax.__version__, stamp._source(activations, builders), "unread")


def looked_up(function, *args):
    """The problem that `function` asks a GPU's table about."""

    def stop(device_kind, kernel, problem, rule):
        raise LookupError(problem)

    device = jax.sharding.AbstractDevice(device_kind="Any", num_cores=None, platform="gpu")
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)),
        mock.patch.object(lookup, "find", stop),
        mock.patch.object(jax, "__version_info__", max(jax.__version_info__, (0, 11, 2))),
        pytest.raises(LookupError) as caught,
    ):
        jax.eval_shape(function, *args)
    (problem,) = caught.value.args
    return {**problem, "dtype": jnp.dtype(problem["dtype"]).name}


def lstm_problem(dtype, **sizes):
    """That of an entry for the plain LSTM."""

    def lstm():
        weights = jaxops.lstm_init(jax.random.key(0), 3, 4, dtype=dtype)
        return jaxops.lstm(weights, jnp.zeros((1, 8, 3), dtype))

    return {"dtype": dtype, "cell": [looked_up(lstm)["cell"]], **sizes}


def won(problem, **config):
    return table.Entry(problem, "passed", 1.0, 2.0, config)


def write(device_kind, path=None, **lists):
    tuned = {kernel: table.Tuned(fresh_stamp(kernel), entries) for kernel, entries in lists.items()}
    table.update(path or table.user_path(device_kind), device_kind, tuned)
