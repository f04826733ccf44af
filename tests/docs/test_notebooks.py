"""The notebooks as they are committed. tests/integration runs them."""

import ast
import json
from pathlib import Path

import pytest

import jaxops

FOLDER = Path(__file__).parents[2] / "notebooks"


def cells(notebook):
    return json.loads(notebook.read_text("utf-8"))["cells"]


def test_the_tours_code_uses_every_public_name():
    code = [cell for cell in cells(FOLDER / "tour.ipynb") if cell["cell_type"] == "code"]
    tree = ast.parse("\n".join("".join(cell["source"]) for cell in code))
    used = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    public = {f"{m.__name__}.{name}" for m in (jaxops, jaxops.nnx) for name in m.__all__}
    assert public - used == set()


@pytest.mark.parametrize("notebook", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_it_was_saved_after_one_clean_run_with_its_plots(notebook):
    code = [cell for cell in cells(notebook) if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"] == []
