"""Every option with every estimator, against the slow reference."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from advantaged import engine
from advantaged.model import InvalidRolloutError, NonFiniteError, Result
from tests.support import raw
from tests.support.definitions.rollouts import batch_shape, waiting_steps
from tests.support.problems import (
    KINDS,
    STREAMING,
    pick,
    problems,
    random_estimator,
    random_rollout,
    rows,
    seeds,
)
from tests.support.reference import (
    assert_moments,
    assert_same,
    is_well_spread,
    reference,
    references,
    used_entries,
)
from tests.support.responses import RESPONSE_KINDS, as_rollout, response_problems, response_rows

any_problems = problems() | response_problems()
poisons = st.sampled_from([np.nan, np.inf, -np.inf])


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_engine_matches_the_reference(kind, data):
    rollout, estimator = data.draw(problems([kind]))
    result = engine.compute(rollout, estimator)
    assert_same(result, reference(rollout, estimator))
    assert result.advantages.dtype == result.returns.dtype == rollout.rewards.dtype
    assert_moments(result)


@pytest.mark.parametrize("kind", RESPONSE_KINDS)
@given(data=st.data())
def test_engine_matches_the_reference_on_responses(kind, data):
    arguments, estimator = data.draw(response_problems([kind]))
    result = engine.compute(as_rollout(arguments), estimator)
    assert_same(result, reference(arguments, estimator))
    dtype = arguments.get("scores", arguments.get("token_rewards")).dtype
    assert result.advantages.dtype == result.returns.dtype == dtype
    assert_moments(result)


@pytest.mark.parametrize("source", [problems, response_problems])
@given(data=st.data(), normalize=st.booleans())
def test_each_interface_matches_the_reference(api, source, data, normalize):
    batch, estimator = data.draw(source())
    expected = reference(batch, estimator, normalize)
    assume(not normalize or is_well_spread(expected))
    result = api.compute(as_rollout(batch), estimator, normalize=normalize)
    assert_same(result, expected)
    assert result.moments.count == expected.raw.size
    inputs = batch.values() if isinstance(batch, dict) else (batch.mask, batch.loss_mask)
    for array in (result.advantages, result.returns, result.mask):
        assert array.flags.writeable and array.flags.c_contiguous
        assert not any(np.shares_memory(array, given) for given in inputs)
    assert not np.shares_memory(result.advantages, result.returns)


@pytest.mark.parametrize("source", [problems, response_problems])
@given(data=st.data(), normalize=st.booleans())
def test_a_raw_stub_matches_the_reference(stub, source, data, normalize):
    batch, estimator = data.draw(source())
    expected = reference(batch, estimator, normalize)
    assume(not normalize or is_well_spread(expected))
    result = raw.compute(stub, batch, estimator, normalize)
    assert_same(result, expected)
    assert result.moments.count == expected.raw.size


@given(any_problems)
def test_the_service_gives_the_engines_bits(client, problem):
    rollout, estimator = as_rollout(problem[0]), problem[1]
    assert_same(client.compute(rollout, estimator), engine.compute(rollout, estimator), 0)


@pytest.mark.parametrize("source", [problems, response_problems])
@given(data=st.data(), seed=seeds, poison=poisons)
def test_a_non_finite_entry_that_matters_is_named(api, source, data, seed, poison):
    batch, estimator = data.draw(source())
    used = {name: np.argwhere(flags) for name, flags in used_entries(batch, estimator).items()}
    used = [(name, indices) for name, indices in used.items() if len(indices)]
    assume(used)
    rng = np.random.default_rng(seed)
    field, indices = pick(rng, *used)
    index = tuple(pick(rng, *indices))
    (batch[field] if isinstance(batch, dict) else getattr(batch, field))[index] = poison
    with pytest.raises(NonFiniteError) as caught:
        api.compute(as_rollout(batch), estimator)
    assert caught.value.field == field
    assert caught.value.index == index or not index


@given(problems(), seeds)
def test_a_reward_while_waiting_is_refused_until_it_is_explained(api, problem, seed):
    rollout, estimator = problem
    waiting = waiting_steps(rollout)
    if waiting.any():
        index = tuple(pick(np.random.default_rng(seed), *np.argwhere(waiting)))
        rollout.rewards[waiting], rollout.rewards[index] = 0, -1
        with pytest.raises(InvalidRolloutError, match="masked_rewards") as caught:
            api.compute(replace(rollout, masked_rewards=None), estimator)
        assert caught.value.index == index


def form(rollout):
    """What the rollouts of one call must have in common."""
    return rollout.values is None, rollout.next_values is None, rollout.masked_rewards


@given(
    st.sampled_from(KINDS),
    st.lists(st.integers(0, 12), max_size=6),
    st.sampled_from([(), (2,), (2, 2)]),
    st.booleans(),
    seeds,
)
def test_episodes_match_the_reference(api, kind, lengths, batch, normalize, seed):
    rng = np.random.default_rng(seed)
    axis, autoreset = rng.integers(len(batch) + 1), pick(rng, "same_step", "next_step")
    estimator = random_estimator(rng, kind, (*batch[:axis], 1, *batch[axis:]))
    axis, dtype = pick(rng, axis, axis - len(batch) - 1), pick(rng, np.float32, np.float64, None)
    rollouts = []
    while len(rollouts) < len(lengths):
        length = lengths[len(rollouts)]
        rollout = random_rollout(rng, estimator, length, batch, axis, autoreset, dtype)
        if not rollouts or form(rollout) == form(rollouts[0]):
            rollouts.append(rollout)
    expected = references(rollouts, estimator, normalize)
    assume(not normalize or is_well_spread(*expected))
    results = api.compute_episodes(rollouts, estimator, normalize=normalize)
    for rollout, result, wanted in zip(rollouts, results, expected, strict=True):
        assert_same(result, wanted, None if dtype else 1e-5)
        assert result.advantages.dtype == rollout.rewards.dtype
        if dtype and not normalize:
            assert_moments(result)


@given(response_problems(arrays=False), st.lists(st.integers(0, 12), max_size=3), st.booleans())
def test_groups_span_episodes(api, problem, cuts, normalize):
    arguments, estimator = problem
    if arguments.get("trajectories") is not None:
        cuts = []  # A trajectory's rows must be in one rollout.
    expected = reference(arguments, estimator, normalize)
    assume(not normalize or is_well_spread(expected))
    spans = list(pairwise([0, *sorted(cuts), 12]))
    parts = [as_rollout(response_rows(arguments, *span)) for span in spans]
    results = api.compute_episodes(parts, estimator, normalize=normalize)
    for result, span in zip(results, spans, strict=True):
        assert_same(result, expected.rows(*span))
        assert result.moments.count == result.mask.sum()


@given(problems(STREAMING, 40, constant_in_time=True), st.lists(st.integers(0, 40), max_size=12))
def test_a_stream_with_time_counted_from_the_last_axis_matches_the_reference(client, problem, cuts):
    rollout, estimator = problem
    rollout.time_axis -= rollout.rewards.ndim
    with client.stream(estimator, batch_shape=batch_shape(rollout)) as stream:
        spans = pairwise([0, *sorted(cuts), 40])
        results = [result for span in spans for result in stream.push(rows(rollout, *span))]
        results += stream.flush()
    assert_same(Result.concat(results), reference(rollout, estimator))
    for result in results:
        assert_moments(result)
