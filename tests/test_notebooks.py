"""The notebooks run from top to bottom, and their own assertions hold."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

import jaxops

ROOT = Path(__file__).parents[1]


def read_tour():
    return nbformat.read(ROOT / "notebooks" / "tour.ipynb", as_version=4)


@pytest.mark.long
def test_the_tour_runs():
    tour = nbclient.execute(read_tour(), cwd=ROOT)
    outputs = [output for cell in tour.cells for output in cell.get("outputs", [])]
    assert outputs
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []


def test_the_tour_shows_every_public_name():
    words = set(re.findall(r"\w+", "\n".join(cell.source for cell in read_tour().cells)))
    assert set(jaxops.__all__) - words == set()
