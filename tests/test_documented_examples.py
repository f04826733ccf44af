"""The Python in the README, the manual and the Flax modules' docstrings runs as written."""

import doctest
import re
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("module", [jaxops.linen, jaxops.nnx])
@pytest.mark.optimize(False)
def test_flax_docstrings_run(module):
    failed, attempted = doctest.testmod(module, verbose=False)
    assert attempted
    assert not failed
