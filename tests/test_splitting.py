"""Splitting a large batch never shows."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from advantaged import engine
from advantaged.client import (
    GAE,
    GRPO,
    Client,
    InvalidRolloutError,
    NonFiniteError,
    Rollout,
    TooLargeError,
)
from tests.support.problems import (
    KINDS,
    PER_STEP,
    pick,
    plain_rollout,
    random_estimator,
    random_rollout,
    seeds,
    with_group_size,
)
from tests.support.reference import assert_moments, assert_same, is_well_spread, reference
from tests.support.responses import RESPONSE_KINDS, as_rollout, random_responses, response_problems
from tests.support.servers import Server

FEW_BYTES = ("--max-message-bytes=16KiB", "--max-request-bytes=16KiB")


@pytest.fixture(
    scope="module", params=[FEW_BYTES, ("--max-request-steps=150",)], ids=["bytes", "steps"]
)
def cramped(request):
    """A client of a server that takes only small messages."""
    with Server(*request.param) as server, Client(server.address) as client:
        yield client


def assert_whole(client, batch, estimator, normalize):
    expected = reference(batch, estimator, normalize)
    if normalize:
        assume(is_well_spread(expected))
    result = client.compute(as_rollout(batch), estimator, normalize=normalize)
    assert_same(result, expected)
    assert result.moments.count == expected.raw.size
    if not normalize:
        assert_moments(result)


@given(
    st.sampled_from(KINDS),
    st.sampled_from([(20, (40,)), (12, (7, 5)), (400, ()), (300, (2,))]),
    st.sampled_from(["same_step", "next_step"]),
    st.booleans(),
    seeds,
)
def test_pieces_give_the_whole_answer(cramped, kind, size, autoreset, normalize, seed):
    rng, (length, batch) = np.random.default_rng(seed), size
    axis = rng.integers(len(batch) + 1)
    estimator = random_estimator(rng, kind, (*batch[:axis], length, *batch[axis:]))
    rollout = random_rollout(rng, estimator, length, batch, axis, autoreset)
    try:
        assert_whole(cramped, rollout, with_group_size(rng, estimator, rollout), normalize)
    except TooLargeError:
        # Only a long stretch with no end can be too large.
        ends = [f for f in (rollout.terminated, rollout.truncated) if f is not None]
        assert length > 20 and np.mean(ends or 0) < 0.1


@given(response_problems(counts=(20, 200), widths=(0, 16)), st.booleans())
def test_pieces_of_responses_give_the_whole_answer(cramped, problem, normalize):
    assert_whole(cramped, *problem, normalize)


@pytest.mark.parametrize("scale", [True, "batch"])
def test_what_sees_the_whole_call_does_so_across_pieces(cramped, scale):
    scores, groups = np.arange(900.0) ** 2, np.arange(900)
    with pytest.raises(InvalidRolloutError, match=r"^groups.*actors"):
        cramped.compute(Rollout.from_responses(scores=scores, groups=groups), GRPO(scale))
    groups[-1] = 0
    assert_whole(cramped, {"scores": scores, "groups": groups}, GRPO(scale), False)


@pytest.mark.parametrize(("field", "index"), [("scores", (190, 1)), ("values", (190, 7))])
def test_an_error_in_a_piece_of_responses_is_in_the_callers_coordinates(cramped, field, index):
    mask = np.tile(np.arange(9) % 2, (200, 1))
    arguments = {"mask": mask, "scores": np.ones((200, 2)), "values": np.ones(mask.shape)}
    arguments["scores"][:100] = 0
    arguments[field][index] = np.nan
    with pytest.raises(InvalidRolloutError) as caught:
        cramped.compute(
            Rollout.from_responses(**arguments, trajectories=np.arange(200) % 100), GAE()
        )
    assert (caught.value.field, caught.value.index) == (field, index)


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


def repeated(expected, repeat):
    for holder in filter(None, (expected, expected.groups)):
        vars(holder).update({name: repeat(a) for name, a in vars(holder).items() if np.ndim(a)})
    return expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_a_large_batch_is_answered_as_the_small_ones_that_it_repeats(api, kind, seed):
    rng, copies = np.random.default_rng([seed, KINDS.index(kind)]), 3000
    estimator = random_estimator(rng, kind, None)
    small = random_rollout(rng, estimator, 24, (6,), 0, pick(rng, "same_step", "next_step"))
    small.groups = np.arange(6) // 3
    if isinstance(estimator, GRPO) and estimator.scale == "batch":
        estimator = replace(estimator, scale=True)
    arrays = {
        name: getattr(small, name) for name in (*PER_STEP, "last_values", "starts_with_reset")
    }
    large = replace(small, **{n: np.tile(a, copies) for n, a in arrays.items() if np.ndim(a)})
    large.groups = np.arange(6 * copies) // 3
    result, expected = api.compute(large, estimator), reference(small, estimator)
    assert_same(result, repeated(expected, lambda array: np.tile(array, copies)))


@pytest.mark.parametrize("kind", RESPONSE_KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_many_responses_are_answered_as_the_few_that_they_repeat(api, kind, seed):
    rng, copies = np.random.default_rng([seed, RESPONSE_KINDS.index(kind)]), 1500
    estimator = random_estimator(rng, kind, None)
    if isinstance(estimator, GRPO) and estimator.scale == "batch":
        estimator = replace(estimator, scale=True)
    few = random_responses(rng, estimator, (12, 40))
    many = few | {
        n: np.concatenate([a] * copies) for n, a in few.items() if np.ndim(a) and n != "weights"
    }
    for name in many.keys() & {"groups", "trajectories"}:
        many[name] = (
            np.unique(many[name], return_inverse=True)[1] + np.arange(12 * copies) // 12 * 12
        )
    result, expected = api.compute(as_rollout(many), estimator), reference(few, estimator)
    assert_same(result, repeated(expected, lambda array: np.concatenate([array] * copies)))


def test_six_million_flat_steps_are_cut_at_episode_ends(client):
    rng, size = np.random.default_rng(0), 6_000_000
    rewards, values, next_values = rng.standard_normal((3, size), np.float32)
    flags = {name: rng.random(size, np.float32) < 0.005 for name in ("terminated", "truncated")}
    rollout = Rollout.from_next_values(
        rewards=rewards, values=values, next_values=next_values, **flags
    )
    result = client.compute(rollout, GAE())
    assert_same(result, engine.compute(rollout, GAE()))
    assert result.moments.count == size
    rewards[5_999_000] = np.nan
    with pytest.raises(NonFiniteError, match=r"^rewards\[5999000\] "):
        client.compute(rollout, GAE())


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


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        (FEW_BYTES, r"16384 \(max_request_bytes"),
        (["--max-request-steps=2000"], r"2000 \(max_request_steps"),
    ],
)
def test_what_cannot_be_split_is_refused_with_the_limit(flags, limit):
    with Server(*flags) as server, Client(server.address) as client:
        rollout = plain_rollout(5000, 2)
        assert_same(client.compute(rollout, GAE()), engine.compute(rollout, GAE()))
        rollout.terminated[:, 1] = False
        with pytest.raises(
            TooLargeError, match=rf"\[.*1\] .*episode.* {limit}|episode.*1\] .* {limit}"
        ):
            client.compute(rollout, GAE())
        grouped = Rollout(rewards=np.ones((5000, 60)), groups=[1] * 5 + [2] * 55)
        assert client.compute(grouped, GRPO()).groups.size[[0, -1]].tolist() == [5, 55]
        for length in (100, 20_000):
            refusal = pytest.raises(TooLargeError, match=f"chunk 0: .* {limit}")
            with (
                Client(server.address) as new,
                refusal,
                new.stream(GAE(), batch_shape=(50,)) as stream,
            ):
                stream.push(plain_rollout(length, 50))
                stream.flush()
