"""Chooses the stages of `.ci/run --quick` from the changed paths on standard input.

Prints a line for each stage to run: its name, then any test paths that narrow it. What becomes of
every stage goes to standard error.
"""

import fnmatch
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]

STAGES = [
    "lint",
    "sdist",
    "types",
    "site",
    "tests",
    "sanitize",
    "thread-sanitize",
    "avx512",
    "arm",
    "integration",
    "newest-jax",
    "modes",
    "next-jax",
    "lowest",
    "gpu",
    "gpu-oldest-jax",
    "no-compiler",
]


class Rule(NamedTuple):
    """What a change to a path needs. In `paths`, a * matches across folders."""

    paths: str
    # Stages to run. "stage:glob" runs the matching tests, or the whole stage if none match. In a
    # glob, {path} is the changed path and {folder} is the name of its folder.
    run: str
    # Slow stages that the change can break too, and that are left to the full run.
    defer: str = ""


# Any file can break the style, or a link in the docs.
ALWAYS = "lint site tests:tests/docs/test_manual.py"
PACKAGE = "sdist types tests"
GPU = "gpu gpu-oldest-jax"
VERSIONS = "newest-jax modes next-jax lowest"
# Each of these imports the package.
IMPORTERS = f"sanitize avx512 arm integration {VERSIONS} {GPU} no-compiler"
KERNEL = "sdist types tests:tests/test_package.py"
KERNEL_USERS = f"tests integration newest-jax {GPU}"

# The first rule that matches a path applies. A path with no rule runs every stage.
RULES = [
    Rule("README.md", "sdist tests:tests/docs newest-jax:tests/docs"),
    Rule("*.md docs/*", "tests:tests/docs newest-jax:tests/docs"),
    Rule("mkdocs.yml", "tests:tests/docs"),
    Rule(".clang-format .github/*", ""),
    Rule(".ci/wheel", ""),  # .ci/run makes the wheel again whenever one of its inputs changes.
    Rule(".ci/arm tests/simd/every_kernel.py", "arm"),
    Rule(".ci/sanitize", "sanitize"),
    Rule(".ci/avx512 tests/simd/portable_avx512.h", "avx512"),
    Rule(".ci/thread-sanitize tests/*.cc tests/*.h", "thread-sanitize"),
    Rule("CMakeLists.txt", "sdist tests sanitize thread-sanitize avx512 no-compiler", IMPORTERS),
    Rule("build_backend.py", "sdist tests no-compiler"),
    Rule("jaxops/_simd/src/*", "sdist tests sanitize thread-sanitize avx512", IMPORTERS),
    Rule("jaxops/_simd/*", f"{PACKAGE} sanitize", IMPORTERS),
    Rule("jaxops/_ops/recurrent/gpu/*", f"{PACKAGE} gpu:tests/gpu/test_recurrent*", IMPORTERS),
    Rule("jaxops/_ops/*/*", f"{PACKAGE} newest-jax:tests/{{folder}}", IMPORTERS),
    Rule("jaxops/convert/*", f"{PACKAGE} integration:tests/integration/test_convert*", IMPORTERS),
    Rule("jaxops/_tuning/*", f"{PACKAGE} gpu:tests/gpu/test_tuning*", IMPORTERS),
    Rule("jaxops/*", PACKAGE, IMPORTERS),
    Rule("pallas_kernels/lanes/*", f"{KERNEL} gpu", KERNEL_USERS),
    Rule("pallas_kernels/*/*", f"{KERNEL} gpu:tests/gpu/test_{{folder}}*", KERNEL_USERS),
    Rule("pallas_kernels/*", f"{KERNEL} gpu", KERNEL_USERS),
    Rule("benchmarks/common/cells.py", "tests", IMPORTERS),  # The tests use these cells too.
    Rule(
        "benchmarks/*",
        "gpu:tests/gpu/test_report* integration:tests/integration/test_gpu_report.py",
        f"integration {GPU}",
    ),
    Rule("examples/*", "types tests:tests/examples newest-jax:tests/examples integration"),
    Rule("notebooks/*", "tests:tests/docs integration:tests/integration/test_notebooks.py", "gpu"),
    # Other tests import this one.
    Rule("tests/test_package.py", "tests:tests/test_package.py tests:tests/convert", "newest-jax"),
    Rule("tests/modes/*", "modes", "next-jax"),
    Rule("tests/gpu/test_*", "gpu:{path}", f"integration {GPU}"),
    Rule("tests/gpu/*", "gpu", f"integration {GPU}"),
    Rule("tests/integration/test_notebooks.py", "integration:{path}", "gpu"),
    Rule("tests/integration/test_*", "integration:{path}"),
    Rule("tests/integration/*", "integration"),
    # The sanitizers, the emulator and the GPU report run these too.
    Rule("tests/simd/test_*", "tests:{path} newest-jax:{path}", "sanitize avx512 arm integration"),
    Rule("tests/recurrent/test_*", "tests:{path} newest-jax:{path}", "sanitize"),
    Rule("tests/test_*.py tests/*/test_*.py", "tests:{path} newest-jax:{path}", "next-jax lowest"),
    Rule("tests/*", "tests", f"sanitize avx512 arm integration {VERSIONS} {GPU}"),
]


def find_rule(path: str) -> Rule:
    for rule in RULES:
        if any(fnmatch.fnmatchcase(path, pattern) for pattern in rule.paths.split()):
            return rule
    return Rule(path, " ".join(STAGES))


def choose(changed: list[str]) -> tuple[dict[str, list[str]], set[str]]:
    """The stages to run, each with its test paths or none for all, and the stages deferred."""
    whole: set[str] = set()
    narrowed: dict[str, set[str]] = {}
    deferred: set[str] = set()
    for path, rule in [("", Rule("", ALWAYS)), *((path, find_rule(path)) for path in changed)]:
        deferred.update(rule.defer.split())
        for item in rule.run.split():
            stage, _, pattern = item.partition(":")
            pattern = pattern.format(path=path, folder=Path(path).parent.name)
            if tests := pattern and {str(test.relative_to(ROOT)) for test in ROOT.glob(pattern)}:
                narrowed.setdefault(stage, set()).update(tests)
            else:
                whole.add(stage)
    chosen = {stage: outermost(tests) for stage, tests in narrowed.items()}
    return chosen | {stage: [] for stage in whole}, deferred - whole


def outermost(tests: set[str]) -> list[str]:
    return sorted(test for test in tests if tests.isdisjoint(map(str, Path(test).parents)))


def main() -> None:
    chosen, deferred = choose([path for path in sys.stdin.read().splitlines() if path])
    for stage in STAGES:
        if stage in chosen:
            print(stage, *chosen[stage])
            verdict = " ".join(["run", *chosen[stage]])
            if stage in deferred:
                verdict += "; the rest is DEFERRED to the full run, and may be broken"
        elif stage in deferred:
            verdict = "DEFERRED to the full run, and may be broken"
        else:
            verdict = "skipped: no input changed"
        print(f"  {stage:16} {verdict}", file=sys.stderr)
    print("Only the full run tries the README's command, and the latest releases.", file=sys.stderr)


if __name__ == "__main__":
    main()
