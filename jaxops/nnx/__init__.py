"""Flax NNX modules."""

from jaxops.nnx._layers import BatchFC, Embed, PReLU
from jaxops.nnx._recurrent import GRU, LSTM
from jaxops.nnx._rnn import RNN
from jaxops.nnx._row_optimizer import RowOptimizer
from jaxops.nnx._row_sparse import row_sparse

__all__ = ["GRU", "LSTM", "RNN", "BatchFC", "Embed", "PReLU", "RowOptimizer", "row_sparse"]
