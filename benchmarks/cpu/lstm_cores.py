"""Print, as JSON, how LSTM training compares with PyTorch on the cores that this process has."""

import json
import sys

import torch

from benchmarks.common import lstm
from benchmarks.common.lstm import LSTMShape
from benchmarks.common.timing import benchmark, check_agreement
from jaxops._tuning.pool import CORES

SHAPES = [LSTMShape(128, 16, 128, 128), LSTMShape(256, 64, 256, 256), LSTMShape(64, 32, 512, 512)]


def main() -> None:
    torch.set_num_threads(CORES)
    torch.set_flush_denormal(True)  # As XLA does.
    figures = {}
    for shape in [LSTMShape(2, 2, 4, 8)] if "--rehearse" in sys.argv else SHAPES:
        inputs = lstm.make_inputs(shape)
        pytorch, ours = lstm.pytorch(inputs, True), lstm.ours(inputs, True, implementation="simd")
        check_agreement(
            {"PyTorch": lstm.from_pytorch_result(pytorch(), shape.steps), "ours": ours()}
        )
        times = benchmark({"PyTorch": pytorch, "ours": ours}, rounds=7, tolerance=None)
        figures[f"{shape}: ms"] = times.milliseconds("ours")
        figures[f"{shape}: PyTorch / ours"] = times.ratio("PyTorch", "ours")
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
