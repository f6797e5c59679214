import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fslcli.report.statistics import estimate, holm, wilson


@given(st.lists(st.floats(0, 1), max_size=8), st.floats(0.001, 0.5))
def test_holm_rejects_what_the_step_down_procedure_does(p_values, level):
    rejected = 0
    while (
        rejected < len(p_values)
        and sorted(p_values)[rejected] * (len(p_values) - rejected) <= level
    ):
        rejected += 1
    assert (
        sorted(
            p for p, corrected in zip(p_values, holm(p_values), strict=True) if corrected <= level
        )
        == sorted(p_values)[:rejected]
    )


def test_one_episode_has_no_interval_and_equal_results_no_difference():
    assert estimate(np.array([3.0])).ci95 is None
    assert estimate(np.zeros(5)).p == 1


@pytest.mark.parametrize(("right", "count"), [(0, 5), (33, 40), (40, 40)])
def test_wilsons_interval_is_scipys(right, count):
    assert wilson(right, count) == pytest.approx(
        [100 * each for each in stats.binomtest(right, count).proportion_ci(method="wilson")]
    )
