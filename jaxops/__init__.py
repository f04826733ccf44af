"""Fast LSTMs and other neural-network operations for JAX.

The Flax modules are in `jaxops.nnx` and `jaxops.linen`, which load Flax when first used.
"""

import importlib
from typing import TYPE_CHECKING

from jaxops._dispatch.choice import Choice, explain
from jaxops._ops.activations import ACTIVATIONS, Activation, linear, relu, sigmoid, tanh
from jaxops._ops.batch_fc import batch_fc
from jaxops._ops.lstm.block import LSTMBlock, lstm_block_cell, lstm_block_time_loop
from jaxops._ops.lstm.layer import lstm, lstm_cell
from jaxops._ops.lstm.weights import LSTMCarry, LSTMWeights, lstm_init, lstm_zero_carry
from jaxops._ops.reductions import reduce_max, reduce_min, reduce_sum

__all__ = [
    "ACTIVATIONS",
    "Activation",
    "Choice",
    "LSTMBlock",
    "LSTMCarry",
    "LSTMWeights",
    "batch_fc",
    "explain",
    "linear",
    "lstm",
    "lstm_block_cell",
    "lstm_block_time_loop",
    "lstm_cell",
    "lstm_init",
    "lstm_zero_carry",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "relu",
    "sigmoid",
    "tanh",
]

if TYPE_CHECKING:
    from jaxops import linen as linen
    from jaxops import nnx as nnx
else:

    def __getattr__(name: str) -> object:
        if name in ("linen", "nnx"):
            return importlib.import_module(f"jaxops.{name}")
        raise AttributeError(f"module 'jaxops' has no attribute {name!r}")
