"""Flax NNX modules."""

from jaxops.nnx._layers import BatchFC, Embed, PReLU
from jaxops.nnx._rnn import RNN

__all__ = ["RNN", "BatchFC", "Embed", "PReLU"]
