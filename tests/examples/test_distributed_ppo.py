import re
import signal
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from advantaged.client import Result
from examples.distributed_ppo import Agent, Settings, collect, training_data
from tests.support.servers import Server, wait_until


def test_it_learns_while_its_server_is_killed_and_restarted(start_example, tmp_path):
    with Server() as server:
        options = "--goal-return", 150, "--total-steps", 60_000
        run = start_example("distributed_ppo", "--target", server.address, *options)
        wait_until(lambda: run.poll() or server.metric("advantaged_steps_total") > 2000, 120)
        server.stop(signal.SIGKILL)
        server.start()
        output, errors = run.communicate()
        assert run.returncode == 0, errors
        assert server.metric("advantaged_steps_total") > 0
    assert float(re.search(r"mean return (\S+) after", output)[1]) >= 150
    assert [path.name for path in tmp_path.iterdir()] == ["distributed_ppo.png"]


def test_an_actors_error_ends_the_run_with_its_message(start_example, tmp_path):
    target = f"unix:{tmp_path}/gone"
    run = start_example("distributed_ppo", "--target", target, "--timeout-seconds", 0.2)
    _, errors = run.communicate()
    assert run.returncode == 1
    assert target in errors
    assert "Traceback" not in errors


def test_time_limits_bootstrap_and_reset_rows_are_masked(client):
    # A fresh policy never reaches the flag: each episode is 200 steps of reward −1, then a reset.
    # The first ends on a rollout's last row, and the second inside a rollout.
    settings = Settings(env_id="MountainCar-v0", num_envs=2, num_steps=100, lam=0, reward_scale=1)
    torch.manual_seed(0)
    agent = Agent(settings.env_id)
    batches = list(islice(collect(settings, 0, agent, client), 5))
    result = Result.concat(batch.result for batch in batches)
    assert np.flatnonzero(~result.mask.all(axis=1)).tolist() == [200, 401]

    _, values = agent(torch.from_numpy(np.concatenate([batch.observations for batch in batches])))
    targets = -1 + settings.gamma * values.detach().numpy()[1:]
    real = result.mask[:-1]
    assert_allclose(result.returns[:-1][real], targets[real], atol=1e-5)


def test_an_evaluation_environment_does_not_change_what_is_masked(client, monkeypatch):
    # Before Gymnasium 1.4, all vector environments of one kind share their metadata.
    shared = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
    metadata = property(lambda _: shared, lambda *_: None)
    monkeypatch.setattr(gym.vector.SyncVectorEnv, "metadata", metadata)
    batches = collect(Settings(), 0, Agent("CartPole-v1"), client)
    next(batches)
    gym.make_vec("CartPole-v1", 1, "sync", {"autoreset_mode": "SameStep"}).close()
    assert shared["autoreset_mode"] == gym.vector.AutoresetMode.SAME_STEP
    assert not next(batches).result.mask.all()


def test_advantages_are_normalized_across_actors(client):
    torch.manual_seed(0)
    agent = Agent("CartPole-v1")
    batches = [next(collect(Settings(reward_scale=x), 0, agent, client)) for x in (0.1, 1.0)]
    raw = np.concatenate([batch.result.advantages[batch.result.mask] for batch in batches])
    *_, advantages, _ = training_data(batches)
    assert advantages.numpy() == pytest.approx((raw - raw.mean()) / raw.std(ddof=1), abs=1e-5)
