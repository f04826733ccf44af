"""The Python in the README, the manual and the Flax modules' docstrings runs as written."""

import doctest
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx

import jaxops.linen
import jaxops.nnx

ROOT = Path(__file__).parents[1]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


MANUAL = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))


@pytest.mark.parametrize("page", ["README.md", *filter(python_blocks, MANUAL)])
@pytest.mark.long
def test_page_runs(page):
    blocks = python_blocks(page)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})


@pytest.mark.parametrize(
    ("package", "name"),
    [(package, name) for package in ("linen", "nnx") for name in getattr(jaxops, package).__all__],
)
@pytest.mark.optimize(False)
def test_flax_docstrings_run(package, name):
    module = getattr(jaxops, package)
    names = {"jax": jax, "jnp": jnp, "jaxops": jaxops, "optax": optax, "nn": linen, "nnx": nnx}
    tests = doctest.DocTestFinder().find(getattr(module, name), globs=vars(module) | names)
    results = list(map(doctest.DocTestRunner(verbose=False).run, tests))
    assert any(attempted for _, attempted in results)
    assert not any(failed for failed, _ in results)
