"""Every option with every estimator, against the slow reference."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from advantaged import engine
from advantaged.engine.scan import scan, window_sums
from advantaged.model import GRPO, RLOO, NonFiniteError
from tests.support import raw
from tests.support.problems import KINDS, problems, random_estimator, random_rollout
from tests.support.reference import assert_same, reference, used_entries

seeds = st.integers(0, 2**32)


def assert_moments(moments, numbers):
    assert moments.count == numbers.size
    if numbers.size:
        wide = numbers.astype(float)
        assert (moments.minimum, moments.maximum) == (wide.min(), wide.max())
        assert moments.mean == pytest.approx(wide.mean(), rel=1e-12, abs=1e-13)
        assert moments.m2 == pytest.approx(wide.var() * wide.size, rel=1e-11, abs=1e-20)


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_engine_matches_the_reference(kind, data):
    rollout, estimator = data.draw(problems([kind]))
    result = engine.compute(rollout, estimator)
    assert_same(result, reference(rollout, estimator))
    decider = rollout.rewards if rollout.values is None else rollout.values
    assert result.advantages.dtype == result.returns.dtype == decider.dtype
    assert_moments(result.moments, result.advantages[result.mask])


@given(problems(), st.booleans())
def test_each_interface_matches_the_reference(api, problem, normalize):
    result, expected = api.compute(*problem, normalize=normalize), reference(*problem, normalize)
    assume(not normalize or expected.raw.size < 2 or not 0 < np.ptp(expected.raw) < 0.3)
    assert_same(result, expected)
    assert result.moments.count == expected.raw.size
    for array in (result.advantages, result.returns, result.mask):
        assert array.flags.writeable and array.flags.c_contiguous
    assert not np.shares_memory(result.advantages, result.returns)
    assert not np.shares_memory(result.mask, problem[0].mask)


@given(problems(), st.booleans())
def test_a_raw_stub_gets_what_the_engine_gives(stub, problem, normalize):
    response = stub.Compute(raw.request(*problem, normalize=normalize))
    assert_same(raw.Result(response.result), engine.compute(*problem, normalize=normalize), 0)


@given(problems(), seeds, st.sampled_from([np.nan, np.inf, -np.inf]))
def test_a_non_finite_entry_that_matters_is_named(api, problem, seed, poison):
    rollout, estimator = problem
    used = used_entries(rollout, estimator)
    entries = [(name, tuple(index)) for name in used for index in np.argwhere(used[name])]
    assume(entries)
    field, index = entries[np.random.default_rng(seed).integers(len(entries))]
    array = np.array(getattr(rollout, field))
    array[index] = poison
    with pytest.raises(NonFiniteError) as caught:
        api.compute(replace(rollout, **{field: array}), estimator)
    assert caught.value.field == field
    assert caught.value.index == index or not array.ndim


@given(
    st.sampled_from(KINDS),
    st.lists(st.integers(0, 12), max_size=6),
    st.sampled_from([(), (2,), (2, 2)]),
    st.sampled_from(["same_step", "next_step"]),
    seeds,
)
def test_episodes_match_a_call_each(api, kind, lengths, batch, autoreset, seed):
    assume(kind not in (GRPO, RLOO))
    rng = np.random.default_rng(seed)
    axis = rng.integers(2) if batch else 0
    estimator = random_estimator(rng, kind, (*batch[:axis], 1, *batch[axis:]))
    rollouts = [random_rollout(rng, estimator, n, batch, axis, autoreset) for n in lengths]
    rollouts = [r for r in rollouts if (r.values is None) == (rollouts[0].values is None)]
    results = api.compute_episodes(rollouts, estimator)
    for rollout, result in zip(rollouts, results, strict=True):
        assert_same(result, reference(rollout, estimator))
        assert result.advantages.dtype == engine.compute(rollout, estimator).advantages.dtype
    if len({result.advantages.dtype for result in results}) == 1:
        for result in results:
            assert_moments(result.moments, result.advantages[result.mask])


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
    sums = window_sums(np.ones((64, 2)), np.ones((64, 2)), n)
    assert sums[:, 0].tolist() == [min(n, 64 - t) for t in range(64)]
