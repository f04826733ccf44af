"""Seeded random cells, against themselves under `lax.scan`."""

import hypothesis
import pytest

from tests.support.cells import assert_matches_scan
from tests.support.random_cells import cell_cases

_FIXTURES_HOLD_NO_STATE = [hypothesis.HealthCheck.function_scoped_fixture]


@pytest.mark.long
@pytest.mark.version_independent(except_for="simd")
@hypothesis.settings(max_examples=15, suppress_health_check=_FIXTURES_HOLD_NO_STATE)
@hypothesis.given(case=cell_cases())
def test_a_random_cell_matches_its_scan(case, implementation):
    assert_matches_scan(case, implementation)
