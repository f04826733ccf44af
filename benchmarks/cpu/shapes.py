"""The sizes at which the recurrent layers are timed."""

from benchmarks.common.lstm import LSTMShape

SHAPES = [
    LSTMShape(100, 1, 64, 64),
    LSTMShape(1000, 8, 32, 32),
    LSTMShape(128, 16, 128, 128),
    LSTMShape(64, 32, 512, 512),
    LSTMShape(256, 64, 256, 256),
]
AWKWARD_SHAPES = [
    LSTMShape(100, 5, 100, 100),
    LSTMShape(50, 256, 100, 100),
    LSTMShape(35, 5, 650, 650),
    LSTMShape(16, 256, 650, 650),
]
