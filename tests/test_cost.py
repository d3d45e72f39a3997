"""What a batch moves over the wire, both directions together."""

import numpy as np
import pytest

from advantaged import engine
from advantaged.client import GAE, GDPO, GRPO, RLOO, Client, Rollout
from tests.support.reference import assert_same
from tests.support.relay import Relay

ROWS, WIDTH = 512, 8192


@pytest.fixture(scope="module")
def batch():
    """A third of the tokens are valid."""
    rng = np.random.default_rng(0)
    return {
        "mask": np.arange(WIDTH) < rng.integers(1, WIDTH * 2 // 3, size=(ROWS, 1)),
        "scores": rng.random(ROWS, np.float32),
        "values": rng.standard_normal((ROWS, WIDTH), np.float32),
        "groups": np.arange(ROWS) // 8,
    }


@pytest.fixture(scope="module")
def cost(server):
    """Gives the bytes of one call on an open connection, and checks the answer."""

    def measure(estimator, make=Rollout.from_responses, **arguments):
        rollout = make(**arguments)
        result, moved = relay.bytes_moved_by(lambda: client.compute(rollout, estimator))
        assert_same(result, engine.compute(rollout, estimator))
        assert moved
        return moved

    with Relay(server.port) as relay, Client(relay.address) as client:
        measure(GRPO(), scores=[0, 1], groups=[0, 0])
        yield measure


@pytest.mark.parametrize("estimator", [GRPO(), RLOO(), GDPO(), GRPO("batch", baseline="length")])
def test_a_group_estimator_moves_under_100_bytes_a_row(cost, batch, estimator):
    each = cost(estimator, **batch) / ROWS
    print(f"\n{each:.1f} bytes a row")
    assert each < 100


def test_long_names_token_rewards_and_a_loss_mask_add_little_to_a_group(cost, batch):
    extra = {
        "groups": [f"prompt-{group:036}" for group in batch["groups"]],
        "token_rewards": batch["mask"] * np.float32(-1e-4),
        "loss_mask": batch["values"] > -1,
    }
    assert cost(GRPO(), **batch | extra) < 100 * ROWS


def test_gae_moves_under_9_bytes_a_valid_token(cost, batch):
    each = cost(GAE(), **batch) / batch["mask"].sum()
    print(f"\n{each:.2f} bytes a valid token")
    assert each < 9


def test_gae_over_turns_moves_bytes_for_each_turn(cost, batch):
    turns = np.broadcast_to(np.arange(WIDTH) // 512, (ROWS, WIDTH))
    assert cost(GAE(), **batch, turns=turns) < 40 * batch["mask"][:, ::512].sum()


def test_rewards_that_are_mostly_0_are_hardly_sent(cost, batch):
    values = batch["values"][:, :512]
    rewards = np.float32(values > 2.5)
    assert cost(GAE(), Rollout, rewards=rewards, values=values, last_values=0) < 9 * values.size


@pytest.mark.parametrize("as_responses", [True, False])
def test_a_group_of_64_by_131072_works_at_default_limits(client, as_responses):
    shape, scores, groups = (64, 131_072), np.arange(64, dtype=np.float32) % 2, np.zeros(64, int)
    if as_responses:
        rollout = Rollout.from_responses(mask=np.ones(shape, bool), scores=scores, groups=groups)
    else:
        rollout = Rollout(rewards=np.zeros(shape, np.float32), groups=groups, time_axis=1)
        rollout.rewards[:, -1] = scores
    result = client.compute(rollout, GRPO(scale=False, group_size=64))
    assert result.advantages.shape == shape
    assert (result.advantages == scores[:, None] - 0.5).all()
    assert result.moments.count == 64 * 131_072
