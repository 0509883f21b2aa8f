"""The tests' own measure of error notices a fault in one head of one token."""

import numpy as np
import pytest

from tests.references import assert_close, relative_error, worst_error

EXACT = np.random.default_rng(0).standard_normal((2, 1024, 32, 16))
ROUNDED = EXACT.astype(np.float16)
BAR = 1e-2


@pytest.mark.parametrize(
    "fault",
    [np.zeros_like, np.flip, lambda head: head * 1.05, lambda head: EXACT[1, 700, 4]],
    ids=["zeroed", "reversed", "5% too large", "its neighbour's"],
)
def test_a_fault_that_the_whole_norm_hides(fault):
    faulty = ROUNDED.copy()
    assert_close(faulty, EXACT, BAR)
    faulty[1, 700, 5] = fault(faulty[1, 700, 5])
    assert relative_error(faulty, EXACT) < BAR
    with pytest.raises(AssertionError, match="one vector is off"):
        assert_close(faulty, EXACT, BAR)


def test_nan_and_a_wrong_shape_fail():
    for wrong in np.float32([[1, 1], [1, np.nan]]), np.ones((1, 2)):
        with pytest.raises(AssertionError):
            assert_close(wrong, np.ones((2, 2)), BAR)


def test_an_error_is_relative_to_its_own_vector_or_to_a_usual_one():
    exact = np.float64([[6, 8], [0, 0], [0, 0], [0, 0]])  # the norms' root mean square is 5
    assert worst_error(exact + np.outer([1, 0, 0, 0], [0, 1]), exact) == pytest.approx(1 / 10)
    assert worst_error(exact + np.outer([0, 1, 0, 0], [0, 1]), exact) == pytest.approx(1 / 5)
