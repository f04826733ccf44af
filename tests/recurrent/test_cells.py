"""Cells that people have, against themselves under `lax.scan`."""

import pytest

from tests.support.cells import CELLS, EVERY_RULE, assert_matches_scan, named_case


@pytest.mark.parametrize("name", CELLS)
def test_a_named_cell_with_every_rule(name, implementation):
    reverse = list(CELLS).index(name) % 2 == 1
    assert_matches_scan(named_case(name, reverse=reverse, **EVERY_RULE), implementation)
