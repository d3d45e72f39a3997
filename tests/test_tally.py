"""What an answer adds to its run's figures, against the same figures from the reference."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from advantaged.model import Moments, Retrace, TotalReward, VTrace
from advantaged.server.sessions import Batches, Chunks
from advantaged.server.settings import Limits
from advantaged.v1 import advantage_pb2 as pb
from tests.support import raw
from tests.support.definitions.groups import GROUPED
from tests.support.definitions.rollouts import batch_shape, columns, episodes
from tests.support.problems import STREAMING, problems, rows
from tests.support.reference import read, reference
from tests.support.responses import response_problems

COUNTS = ("episodes", "reward_sum", "groups", "tied_groups", "ratios", "clipped_ratios")


def expected_counts(batch, estimator, result):
    arrays, _, trajectories = read(batch)
    if isinstance(estimator, GROUPED):
        trained = [t for t in trajectories if any(result.mask[at] for at in t.places)]
        tied = {t.group: bool(result.groups.tied[t.slots[0]]) for t in trajectories}
        return Counter(
            episodes=len(trained),
            reward_sum=sum(trajectory.score for trajectory in trained),
            groups=len(tied),
            tied_groups=sum(tied.values()),
        )
    found = [episode for trajectory in trajectories for episode in trajectory.episodes]
    counts = Counter(episodes=len(found) - running_episodes(batch))
    for step in (step for episode in found for step in episode):
        if any(result.mask[at] for at in step.places):
            counts["reward_sum"] += step.score + sum(float(arrays[n][i]) for n, i in step.rewards)
    if isinstance(estimator, VTrace | Retrace):
        ratios = np.exp(batch.log_ratios[result.mask])
        clip = getattr(estimator, "rho_clip", 1)
        counts.update(ratios=ratios.size, clipped_ratios=np.count_nonzero(ratios > clip))
    return counts


def running_episodes(batch):
    if isinstance(batch, dict):
        return 0
    return sum(not e.ended for i, column in columns(batch) for e in episodes(batch, i, column))


def assert_tallied(tallies, batch, estimator):
    result = reference(batch, estimator)
    counts = expected_counts(batch, estimator, result)
    for name in COUNTS:
        total = sum(getattr(tally, name) for tally in tallies)
        assert total == pytest.approx(counts[name], rel=1e-5, abs=1e-4), name

    numbers = {"advantages": result.raw, "returns": [], "errors": []}
    values = read(batch)[0].get("values")
    if values is not None and not isinstance(estimator, (TotalReward, *GROUPED)):
        values = np.array(values)
        for step in (s for t in read(batch)[2] for episode in t.episodes for s in episode):
            for at in step.places:
                values[at] = values[step.places[0]]
        returns = result.returns[result.mask]
        numbers |= {"returns": returns, "errors": returns - values[result.mask]}
    for name, each in numbers.items():
        moments = Moments.merge(getattr(tally, name) for tally in tallies)
        assert moments.count == len(each), name
        if len(each) > 1:
            wanted, scale = (np.mean(each), np.std(each, ddof=1)), max(1, np.abs(each).max())
            assert (moments.mean, moments.std) == pytest.approx(wanted, abs=1e-5 * scale), name


@pytest.mark.parametrize("source", [problems, response_problems])
@given(data=st.data(), normalize=st.booleans())
def test_a_batch_is_tallied_if_it_is_asked_for(source, data, normalize):
    problem = data.draw(source())
    request = raw.request(*problem, pb.ComputeStreamRequest, normalize=normalize)
    tallied, plain = (
        Batches(Limits(), tally).answer(request.SerializeToString()) for tally in (True, False)
    )
    assert_tallied(tallied.tallies, *problem)
    assert tallied.responses == plain.responses and not plain.tallies


@given(problems(STREAMING, 40, constant_in_time=True), st.lists(st.integers(0, 40), max_size=12))
def test_a_continuing_rollout_is_tallied_as_the_uncut_one(problem, cuts):
    rollout, estimator = problem
    start = {"estimator": raw.request(*problem).estimator, "batch_shape": batch_shape(rollout)}
    requests = [
        pb.ContinueRolloutRequest(start=start),
        *(raw.chunk_request(rows(rollout, *span)) for span in pairwise([0, *sorted(cuts), 40])),
        pb.ContinueRolloutRequest(flush={}),
    ]
    session = Chunks(Limits(), tally=True)
    answers = [session.answer(request.SerializeToString()) for request in requests]
    assert not any(answer.refusals for answer in answers)
    assert_tallied([tally for answer in answers for tally in answer.tallies], rollout, estimator)
