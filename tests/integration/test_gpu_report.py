"""The parts of the GPU report that need PyTorch or a compiler, smoke-tested on a CPU."""

import json
import subprocess
import sys

import jax
import pytest

from benchmarks.gpu import gru
from tests.tuning.jobs import run_here


@pytest.mark.long
def test_the_report_builds_the_cpu_kernels_and_times_pytorch(tmp_path):
    options = "--rehearse --kernels lstm --stages headline cpu --time-limit 600"
    subprocess.run([sys.executable, "-m", "benchmarks.gpu_report", tmp_path, *options.split()])
    lines = map(json.loads, (tmp_path / "cpu.jsonl").read_text().split("\n")[1:])
    results = {line["name"]: line["result"] for line in lines}
    for mode in "training", "forward":
        row = results[f"float16 2, 2, 4, 8, {mode}"]
        assert row["cuDNN / XLA"] > 0
        assert list(row["dropped"]) == ([] if jax.__version_info__ >= (0, 11, 2) else ["kernel"])
    assert "baseline" in results["build"]["Result"]
    assert " passed" in results["tests"]["Result"]
    assert results["cores: 1"]["2, 2, 4, 8: PyTorch / ours"] > 0


@pytest.mark.parametrize("train", [True, False])
def test_the_grus_peers_agree_with_ours(train):
    case = gru.SMOKE_TEST._replace(train=train)
    row = run_here(lambda: gru.row(case, None, autotune=False, unrolls=[2]))
    assert list(row["dropped"]) == ["kernel"]
    assert min(row["cuDNN / XLA"], row["Flax / XLA"]) > 0
