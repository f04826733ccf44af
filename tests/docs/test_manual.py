"""The API reference is complete and up to date, and the links between the pages lead somewhere."""

import collections
import json
import re
from pathlib import Path

import pytest

import jaxops
from docs import make_api

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("notebooks/*.ipynb")]


def prose(page):
    """A page's Markdown, without its blocks of code."""
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
        text = "\n".join("".join(cell["source"]) for cell in cells)
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors(page):
    return [make_api.anchor(title) for title in re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)]


def broken_links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    links = re.findall(r"\]\(([^)\s]+)", text) + re.findall(r'(?:href|src|srcset)="(.+?)"', text)

    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    return [link for link in dict.fromkeys(links) if "://" not in link and not resolves(link)]


def test_the_reference_has_every_public_name_once():
    modules = {"convert": jaxops.convert, "nnx": jaxops.nnx, "linen": jaxops.linen}
    inner = [f"{prefix}.{name}" for prefix, module in modules.items() for name in module.__all__]
    assert sorted(make_api.NAMES) == sorted(jaxops.__all__ + inner), "see FAMILIES in make_api.py"
    repeated = [a for a, n in collections.Counter(anchors(make_api.PAGE)).items() if n > 1]
    assert repeated == [], "GitHub would number these anchors"


def test_the_reference_is_up_to_date():
    assert make_api.PAGE.read_text("utf-8") == make_api.page(), "run python -m docs.make_api"


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## The `top_k` op\n```sh\n# Comment\n```\n"
        "[a](#the-top_k-op) [`b`](page.md#comment) ![c](gone.png) `f[0](x)` [d](page.md)"
    )
    assert broken_links(page) == ["page.md#comment", "gone.png"]
