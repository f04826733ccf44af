"""The notebooks as they are committed. tests/integration runs them."""

import json
import re
from pathlib import Path

import pytest

import jaxops

FOLDER = Path(__file__).parents[2] / "notebooks"


def cells(notebook):
    return json.loads(notebook.read_text("utf-8"))["cells"]


def test_the_tour_shows_every_public_name():
    text = "\n".join("".join(cell["source"]) for cell in cells(FOLDER / "tour.ipynb"))
    assert {*jaxops.__all__, *jaxops.nnx.__all__} - set(re.findall(r"\w+", text)) == set()


@pytest.mark.parametrize("notebook", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_it_was_saved_after_one_clean_run_with_its_plots(notebook):
    code = [cell for cell in cells(notebook) if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"] == []
