"""Flax NNX modules."""

from jaxops.nnx._layers import BatchFC, Embed, PReLU
from jaxops.nnx._lstm import LSTM
from jaxops.nnx._rnn import RNN
from jaxops.nnx._row_optimizer import RowOptimizer

__all__ = ["LSTM", "RNN", "BatchFC", "Embed", "PReLU", "RowOptimizer"]
