"""The notebooks run from their folder, their assertions hold, and no cell compiles when rerun."""

import os
from pathlib import Path

import nbclient
import nbformat
import pytest
from nbformat.v4 import new_code_cell

ROOT = Path(__file__).parents[2]

# The counter is kept in a name that no notebook would use, and shown to work on a new function.
START_COUNTING = """
import jax
import matplotlib.font_manager  # On a new machine, this may say that it is building a cache.
from tests.support.programs import compilations as _compilations

_counting = _compilations()
_compiled = _counting.__enter__()
jax.jit(lambda x: x)(0)
assert _compiled
"""


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.long
def test_it_runs_and_each_cell_runs_again_without_compiling(path, monkeypatch):
    monkeypatch.delenv("PJRT_NPROC", raising=False)  # Which the tests set, and a reader would not.
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    notebook = nbformat.read(path, as_version=4)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    script = [START_COUNTING]
    for source in sources:
        complaint = f"rerunning this cell compiled:\n{source}"
        script += [source, "_compiled.clear()", source, f"assert not _compiled, {complaint!r}"]
    notebook.cells = list(map(new_code_cell, script))

    nbclient.execute(notebook, cwd=path.parent, timeout=120)

    outputs = [output for cell in notebook.cells[1:] for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
