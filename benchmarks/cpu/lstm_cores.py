"""Print, as JSON, how LSTM training compares with PyTorch on the cores that this process has."""

import json
import sys

import torch

from benchmarks.common import lstm as lstm_problem
from benchmarks.common.lstm import Shape
from benchmarks.common.timing import THREADS, check_agreement, race
from benchmarks.cpu import lstm_peers

SHAPES = [Shape(128, 16, 128, 128), Shape(256, 64, 256, 256), Shape(64, 32, 512, 512)]


def main() -> None:
    torch.set_num_threads(THREADS)
    torch.set_flush_denormal(True)  # As XLA does.
    figures = {}
    for shape in [Shape(2, 2, 4, 8)] if "--rehearse" in sys.argv else SHAPES:
        problem = lstm_problem.make_problem(shape)
        contenders = {
            "PyTorch": lstm_peers.pytorch(problem, train=True),
            "ours": lstm_problem.ours(problem, train=True, implementation="simd"),
        }
        check_agreement({name: contender() for name, contender in contenders.items()})
        times = race(contenders, rounds=7)
        figures[f"{shape}: ms"] = times.milliseconds("ours")
        figures[f"{shape}: PyTorch / ours"] = times.ratio("PyTorch", "ours")
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
