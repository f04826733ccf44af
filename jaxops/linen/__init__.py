"""Flax Linen modules."""

from jaxops.linen._layers import BatchFC, Embed, PReLU
from jaxops.linen._recurrent import GRU, LSTM
from jaxops.linen._rnn import RNN

__all__ = ["GRU", "LSTM", "RNN", "BatchFC", "Embed", "PReLU"]
