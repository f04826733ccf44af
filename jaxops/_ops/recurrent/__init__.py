"""The LSTM. `reference.py` is its specification, and the place to start reading."""
