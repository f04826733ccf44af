"""The GRU on a GPU, against our XLA path, Flax and cuDNN."""

import functools
import itertools

from benchmarks.common.lstm import LSTMShape
from benchmarks.gpu import lstm
from benchmarks.gpu.lstm import LSTMCase

CASES = [  # The most useful first.
    *(
        LSTMCase("float16", LSTMShape(256, batch, hidden, hidden))
        for batch, hidden in itertools.product((64, 16), (256, 128, 512))
    ),
    *(LSTMCase("float32", LSTMShape(256, 64, hidden, hidden)) for hidden in (128, 512)),
    LSTMCase("float16", LSTMShape(256, 64, 256, 256), train=False),
]
SMOKE_TEST = lstm.SMOKE_TEST

row = functools.partial(lstm.row, gru=True)
