"""Tuning tables for tests of what dispatch does with them."""

import jax

from jaxops._dispatch import stamp, table
from jaxops._ops.dense.activations import IN_KERNELS


def fresh_stamp(kernel="lstm"):
    """While the sources match, the program's hash, which takes seconds, is never read."""
    activations = IN_KERNELS if kernel in ("lstm", "batch_fc") else ()
    return stamp.Stamp(jax.__version__, stamp._source(activations), "unread")


def won(problem, **config):
    return table.Entry(problem, "passed", 1.0, 2.0, config)


def write(device_kind, path=None, **lists):
    tuned = {kernel: table.Tuned(fresh_stamp(kernel), entries) for kernel, entries in lists.items()}
    table.update(path or table.user_path(device_kind), device_kind, tuned)
