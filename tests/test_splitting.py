"""Splitting a large batch never shows."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from advantaged import engine
from advantaged.client import GAE, GRPO, Client, NonFiniteError, Rollout, TooLargeError
from tests.support.problems import KINDS, plain_rollout, random_estimator, random_rollout
from tests.support.reference import assert_same
from tests.support.servers import Server


@pytest.fixture(scope="module")
def cramped():
    """A client of a server that takes only small messages."""
    with (
        Server("--max-message-bytes=16KiB", "--max-request-bytes=16KiB") as server,
        Client(server.address) as client,
    ):
        yield client


@settings(max_examples=80)
@given(
    st.sampled_from(KINDS),
    st.sampled_from([(60,), (9, 7)]),
    st.integers(0, 1),
    st.sampled_from(["same_step", "next_step"]),
    st.booleans(),
    st.integers(0, 2**32),
)
def test_pieces_give_the_whole_answer(cramped, kind, batch, axis, autoreset, normalize, seed):
    rng = np.random.default_rng(seed)
    estimator = random_estimator(rng, kind, (*batch[:axis], 20, *batch[axis:]))
    rollout = random_rollout(rng, estimator, 20, batch, axis, autoreset)
    rollout.groups = rng.integers(15, size=batch)
    result = cramped.compute(rollout, estimator, normalize=normalize)
    expected = engine.compute(rollout, estimator, normalize=normalize)
    assert_same(result, expected)
    assert result.moments.std == pytest.approx(expected.moments.std, rel=1e-5)


@pytest.mark.parametrize("time_axis", [0, 1])
@pytest.mark.parametrize("field", ["rewards", "values", "last_values"])
def test_an_error_in_a_piece_is_in_the_callers_coordinates(api, field, time_axis):
    shape = (300, 400, 3)
    batch = shape[:time_axis] + shape[time_axis + 1 :]
    fields = {"rewards": np.ones(shape), "values": np.ones(shape), "last_values": np.ones(batch)}
    index = (290, 390, 1) if field != "last_values" else (290, 2)
    fields[field][index] = np.nan
    with pytest.raises(NonFiniteError) as caught:
        api.compute(Rollout(**fields, mask=np.ones(shape), time_axis=time_axis), GAE())
    assert (caught.value.field, caught.value.index) == (field, index)


def test_the_engines_own_pieces_give_the_whole_answer():
    rollout = plain_rollout(700, 500)
    masked = replace(rollout, mask=np.ones((700, 500), bool))
    assert_same(engine.compute(masked, GAE()), engine.compute(rollout, GAE()))


@pytest.mark.parametrize("lengths", [(300_000, 0), (0, 300_000, 0, 5)])
def test_an_empty_episode_may_be_a_piece_of_its_own(api, lengths):
    episodes = [plain_rollout(length, 1) for length in lengths]
    for episode, result in zip(episodes, api.compute_episodes(episodes, GAE()), strict=True):
        assert_same(result, engine.compute(episode, GAE()))


def test_a_client_follows_limits_that_change():
    wide, long = plain_rollout(128, 512), plain_rollout(50_000, 1)
    with Server() as server:
        computing, pipelining = Client(server.address), Client(server.address)
        for rollout, limit in ((wide, 1 << 20), (wide, 65536), (long, 1 << 20)):
            server.stop()
            server.start(f"--max-message-bytes={limit}")
            expected = engine.compute(rollout, GAE())
            assert_same(computing.compute(rollout, GAE()), expected)
            assert_same(*pipelining.pipeline([rollout], GAE()), expected)


def test_2048_by_10000_works_at_default_limits(client):
    rollout = plain_rollout(2048, 10_000)
    assert_same(client.compute(rollout, GAE()), engine.compute(rollout, GAE()))


def test_what_cannot_be_split_is_refused_with_the_limit(cramped):
    with pytest.raises(TooLargeError, match=r"trajectory\[0\] .* 16384 \(max_request_bytes\)"):
        cramped.compute(plain_rollout(5000, 2), GAE())
    grouped = Rollout(rewards=np.ones((100, 60)), groups=[1] * 5 + [2] * 55)
    with pytest.raises(TooLargeError, match=r"groups\[5\] .* 16384 .*scores\[None\]"):
        cramped.compute(grouped, GRPO())
    refusal = pytest.raises(TooLargeError, match=r"chunk 0: .* 16384")
    with refusal, cramped.stream(GAE(), batch_shape=(50,)) as stream:
        stream.push(plain_rollout(100, 50))
    with Client(cramped._settings.target) as unaware:
        refusal = pytest.raises(TooLargeError, match=r"chunk 0: .* 16384")
        with refusal, unaware.stream(GAE(), batch_shape=(50,)) as stream:
            stream.push(plain_rollout(20_000, 50))
    assert cramped.compute(plain_rollout(1500, 2), GAE()).moments.count == 3000
