"""The two sums that the formulas are made of."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from advantaged.engine.scan import scan, window_sums
from tests.support.problems import seeds


@settings(max_examples=60)
@given(st.integers(1, 200_000), st.sampled_from([1, 2, 7, 64, 1023, 1024, 3000]), seeds)
def test_every_form_of_the_scan_solves_the_recurrence(size, width, seed):
    rng = np.random.default_rng(seed)
    shape = (size // width + 1, width)
    b, c = rng.standard_normal(shape), np.where(rng.random(shape) < 0.01, 0, 0.99)
    x = scan(b.copy(), c.copy())
    np.testing.assert_allclose(x[:-1], b[:-1] + c[:-1] * x[1:], atol=1e-11)
    np.testing.assert_array_equal(x[-1], b[-1])


@given(st.integers(1, 70))
def test_a_window_has_n_terms(n):
    sums = window_sums(np.ones((64, 2)), np.ones((64, 2)), n, np.ones((64, 2)))
    assert sums[:, 0].tolist() == [min(n, 64 - t) for t in range(64)]
