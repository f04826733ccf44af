"""The Python in the README, the manual, the contributors' pages and the docstrings runs."""

import doctest
import inspect
import io
import re
import textwrap
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxops
from tests.docs.test_manual import PUBLIC, find

ROOT = Path(__file__).parents[2]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


MANUAL = sorted(
    path.relative_to(ROOT).as_posix()
    for pattern in ("CONTRIBUTING.md", "benchmarks/*.md", "docs/**/*.md")
    for path in ROOT.glob(pattern)
)


@pytest.mark.parametrize("page", ["README.md", *filter(python_blocks, MANUAL)])
@pytest.mark.long
@pytest.mark.optimize(False)
@pytest.mark.usefixtures("ocp")
def test_page_runs(page):
    blocks = python_blocks(page)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})


def test_the_changelogs_step_opens_a_pickle_from_the_first_release():
    stored = b"cjaxops._ops.lstm.weights\nLSTMCarry\n(I1\ncjaxops._ops.activations\nrelu\ntR."
    (step,), names = python_blocks("CHANGELOG.md"), {}
    exec(textwrap.dedent(step), names)
    loaded = names["Unpickler"](io.BytesIO(stored)).load()
    assert (loaded.c, loaded.h) == (1, jaxops.relu)


def docstring_examples(name):
    """The examples of a public name and of its methods, with the imports that api.md states."""
    value = find(name)
    names = {"jax": jax, "jnp": jnp, "jaxops": jaxops, "nn": nn, "nnx": nnx, "optax": optax}
    if name.startswith(("nnx.", "linen.")):
        names[value.__name__] = value
    return [
        test for test in doctest.DocTestFinder().find(value, name, globs=names) if test.examples
    ]


# The functions' examples run in test_package.py and convert/test_layouts.py.
FUNCTIONS = [name for name in PUBLIC if inspect.isfunction(find(name))]
WITHOUT_EXAMPLES = ["ACTIVATIONS", "Choice", "GRUWeights", "LSTMBlock", "LSTMCarry", "LSTMWeights"]


@pytest.mark.parametrize("name", sorted(set(PUBLIC) - {*FUNCTIONS, *WITHOUT_EXAMPLES}))
@pytest.mark.optimize(False)
def test_the_examples_of_a_class_run(name):
    tests = docstring_examples(name)
    assert tests
    for test in tests:
        assert not doctest.DocTestRunner(verbose=False).run(test).failed


def test_no_docstring_has_an_example_that_is_not_run():
    names = set(PUBLIC) - set(WITHOUT_EXAMPLES)
    run = sum(len(test.examples) for name in names for test in docstring_examples(name))
    assert run == sum(path.read_text("utf-8").count(">>> ") for path in ROOT.glob("jaxops/**/*.py"))
