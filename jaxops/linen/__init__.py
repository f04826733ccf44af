"""Flax Linen modules."""

from jaxops.linen._layers import BatchFC, Embed, PReLU
from jaxops.linen._lstm import LSTM
from jaxops.linen._rnn import RNN

__all__ = ["LSTM", "RNN", "BatchFC", "Embed", "PReLU"]
