"""The Python in the README, the manual and the Flax modules' docstrings runs as written."""

import doctest
import re
from pathlib import Path

import pytest

import jaxops.linen
import jaxops.nnx

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/flax.md", "docs/lstm.md"])
def test_page_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})


@pytest.mark.parametrize("module", [jaxops.linen, jaxops.nnx])
def test_flax_docstrings_run(module):
    failed, attempted = doctest.testmod(module, verbose=False)
    assert attempted
    assert not failed
