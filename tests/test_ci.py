"""What `.ci/run --quick` chooses to run for a change."""

import re
import runpy
import subprocess
from pathlib import Path

import pytest

CI = Path(__file__).parents[1] / ".ci"
CHOOSER = runpy.run_path(str(CI / "choose_stages.py"))
STAGES, choose = CHOOSER["STAGES"], CHOOSER["choose"]


def test_the_rules_name_only_stages_that_the_script_has():
    functions = re.findall(r"^(\w+)\(\) \{", (CI / "run").read_text(), re.MULTILINE)
    assert {stage.replace("-", "_") for stage in STAGES} <= set(functions)
    for rule in CHOOSER["RULES"]:
        assert {item.partition(":")[0] for item in f"{rule.run} {rule.defer}".split()} <= {*STAGES}


def test_the_full_run_has_every_stage():
    body = re.search(r"(?ms)^full\(\) \{(.*?)^\}", (CI / "run").read_text())[1]
    assert set(STAGES) - set(re.findall(r"[\w-]+", body)) == {"tests"}  # "readme" runs those.


@pytest.mark.parametrize("path", ["pyproject.toml", ".ci/run", "a_new_folder/file.py"])
def test_a_path_with_no_rule_runs_everything(path):
    assert choose([path]) == ({stage: [] for stage in STAGES}, set())


def test_a_change_to_an_operation_runs_or_defers_every_stage_that_imports_it():
    chosen, deferred = choose(["jaxops/_ops/top_k/xla.py"])
    assert (chosen["tests"], chosen["newest-jax"]) == ([], ["tests/top_k"])
    assert set(STAGES) - {*chosen, *deferred} == {"thread-sanitize"}


def test_a_stage_runs_in_full_if_any_change_needs_it_or_its_tests_are_gone():
    assert choose(["docs/flax.md"])[0]["tests"] == ["tests/docs"]
    assert choose(["docs/flax.md", "tests/support/cases.py"])[0]["tests"] == []
    assert choose(["tests/dense/test_deleted.py"])[0]["tests"] == []


@pytest.mark.parametrize("arguments", ["--fast", "--list", "--quick --list one two"])
def test_an_unknown_option_is_an_error(arguments):
    result = subprocess.run([CI / "run", *arguments.split()], capture_output=True, text=True)
    assert (result.returncode, result.stderr[:6]) == (1, "Usage:")
