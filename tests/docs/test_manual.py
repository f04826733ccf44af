"""docs/api.md lists every public name, and says where each is defined.

The site's build checks the manual's links.
"""

import inspect
import operator
import re
from pathlib import Path

import jaxops

DOCS = Path(__file__).parents[2] / "docs"
ENTRIES = re.findall(r"^### \[`(.+)`\]\((.+)\)$", (DOCS / "api.md").read_text("utf-8"), re.M)
PUBLIC = [
    *jaxops.__all__,
    *(f"{m}.{name}" for m in ("convert", "linen", "nnx") for name in getattr(jaxops, m).__all__),
]


def find(name):
    return operator.attrgetter(name)(jaxops)


def test_the_reference_has_every_public_name_once():
    assert sorted(name for name, _ in ENTRIES) == sorted(PUBLIC)


def test_each_name_links_to_the_file_that_defines_it():
    def source(name):
        # A constant does not know its module, so this one is located by its entries' class.
        module = inspect.getmodule(find("Activation" if name == "ACTIVATIONS" else name))
        return f"../{module.__name__.replace('.', '/')}.py"

    assert dict(ENTRIES) == {name: source(name) for name, _ in ENTRIES}
