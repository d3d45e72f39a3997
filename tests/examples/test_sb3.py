"""Unmodified PPO and A2C, with the service behind their rollout buffers."""

import base64
import json
import os
import subprocess
import sys
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from advantaged.client import UnavailableError
from advantaged.client.sb3 import RemoteDictRolloutBuffer, RemoteRolloutBuffer
from tests.support.servers import Server
from tests.support.snippets import ROOT

TOKEN = "not-for-a-checkpoint"


def dict_cartpole():
    env = gym.make("CartPole-v1")
    half = gym.spaces.Box(-np.inf, np.inf, (2,))
    space = gym.spaces.Dict(cart=half, pole=half)
    return gym.wrappers.TransformObservation(env, lambda x: {"cart": x[:2], "pole": x[2:]}, space)


def remote(target, buffer=RemoteRolloutBuffer, **settings):
    return {"rollout_buffer_class": buffer, "rollout_buffer_kwargs": {"target": target, **settings}}


class Recorder(BaseCallback):
    """Keeps what each rollout leaves in the buffer, and the rows that met a time limit."""

    def __init__(self):
        super().__init__()
        self.advantages, self.returns, self.time_limits = [], [], set()

    def _on_step(self):
        if any(info.get("TimeLimit.truncated") for info in self.locals["infos"]):
            self.time_limits.add(self.model.rollout_buffer.pos)
        return True

    def _on_rollout_end(self):
        self.advantages.append(self.model.rollout_buffer.advantages.copy())
        self.returns.append(self.model.rollout_buffer.returns.copy())


def record(algorithm, policy, env, n_envs, **options):
    """Three rollouts. With a learning rate of 0, both buffers see the same ones."""
    envs = make_vec_env(env, n_envs, seed=0)
    model = algorithm(
        policy, envs, n_steps=320, gamma=0.9, gae_lambda=0.8, learning_rate=0, seed=0, **options
    )
    model.learn(3 * 320 * n_envs, recorder := Recorder())
    return recorder


def assert_same(ours, theirs):
    assert_allclose(ours.advantages, theirs.advantages, rtol=1e-5, atol=1e-5, strict=True)
    assert_allclose(ours.returns, theirs.returns, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(("algorithm", "n_envs"), [(PPO, 3), (A2C, 1)])
def test_advantages_equal_sb3s_own_on_pendulum(server, algorithm, n_envs):
    def pendulum():
        return gym.make("Pendulum-v1", max_episode_steps=128)

    before = server.metric("advantaged_steps_total")
    ours = record(algorithm, "MlpPolicy", pendulum, n_envs, **remote(server.address))
    assert server.metric("advantaged_steps_total") - before == 3 * 320 * n_envs
    assert {127, 319} <= ours.time_limits  # Inside a rollout, and on its last row.
    assert_same(ours, record(algorithm, "MlpPolicy", pendulum, n_envs))


@pytest.mark.parametrize("algorithm", [PPO, A2C])
def test_advantages_equal_sb3s_own_with_dict_observations(server, algorithm):
    before = server.metric("advantaged_steps_total")
    options = remote(server.address, RemoteDictRolloutBuffer)
    ours = record(algorithm, "MultiInputPolicy", dict_cartpole, 2, **options)
    assert server.metric("advantaged_steps_total") - before == 3 * 320 * 2
    assert_same(ours, record(algorithm, "MultiInputPolicy", dict_cartpole, 2))


@pytest.mark.parametrize(
    ("algorithm", "options"), [(PPO, {"n_steps": 128, "batch_size": 256}), (A2C, {})]
)
def test_cartpole_is_learned(server, algorithm, options):
    envs = make_vec_env("CartPole-v1", 8, seed=0)
    model = algorithm("MlpPolicy", envs, seed=0, **options, **remote(server.address))
    before, _ = evaluate_policy(model, envs, 16, deterministic=False)
    after, _ = evaluate_policy(model.learn(16_000), envs, 16, deterministic=False)
    assert after > 3 * before


@pytest.mark.parametrize(
    ("algorithm", "policy", "env", "buffer"),
    [
        (PPO, "MlpPolicy", "CartPole-v1", RemoteRolloutBuffer),
        (A2C, "MultiInputPolicy", dict_cartpole, RemoteDictRolloutBuffer),
    ],
)
def test_a_loaded_model_trains_on_through_the_service(
    server, tmp_path, algorithm, policy, env, buffer
):
    options = remote(server.address, buffer, timeout=20)
    model = algorithm(policy, make_vec_env(env), n_steps=64, **options).learn(64)
    model.save(tmp_path / "model")

    loaded = algorithm.load(tmp_path / "model", make_vec_env(env))
    torch.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict())
    before = server.metric("advantaged_steps_total")
    loaded.learn(64)
    assert server.metric("advantaged_steps_total") - before == 64


SAVE_WITH_THE_FIRST_RELEASE = """
import sys
from stable_baselines3 import PPO
from advantaged.client import sb3

assert sb3.__file__.startswith(sys.argv[2])
model = PPO(
    "MlpPolicy", "CartPole-v1", n_steps=64, rollout_buffer_class=sb3.RemoteRolloutBuffer,
    rollout_buffer_kwargs={"target": sys.argv[1], "timeout": 20},
)
model.learn(64).save("model")
model.save("with_buffer", include=["rollout_buffer"])
"""


def test_a_model_saved_by_the_first_release_trains_on(server, tmp_path):
    archive = subprocess.check_output(["git", "archive", "632d7fc", "proto", "client"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=tmp_path, check=True)
    path = os.pathsep.join(str(tmp_path / folder) for folder in ("proto", "client"))
    command = [sys.executable, "-c", SAVE_WITH_THE_FIRST_RELEASE, server.address, tmp_path]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True)

    for name in ("model", "with_buffer"):
        loaded = PPO.load(tmp_path / name, make_vec_env("CartPole-v1"))
        before = server.metric("advantaged_steps_total")
        assert loaded.learn(64, reset_num_timesteps=False).num_timesteps == 128
        assert server.metric("advantaged_steps_total") - before == 64


def test_a_model_outlives_its_server(server, tmp_path):
    gone = remote(f"unix:{tmp_path}/gone", timeout=0.2)
    PPO("MlpPolicy", "CartPole-v1", n_steps=64, **gone).save(tmp_path / "model")
    env = make_vec_env("CartPole-v1")
    with pytest.raises(UnavailableError):
        PPO.load(tmp_path / "model", env).learn(64)
    moved = PPO.load(tmp_path / "model", env, rollout_buffer_kwargs={"target": server.address})
    assert moved.learn(64).num_timesteps == 64
    own = {"rollout_buffer_class": None, "rollout_buffer_kwargs": {}}
    assert PPO.load(tmp_path / "model", env, custom_objects=own).learn(64).num_timesteps == 64


def saved_bytes(path):
    """All that a saved model holds, with its pickles decoded."""
    with zipfile.ZipFile(path) as archive:
        parts = [archive.read(name) for name in archive.namelist()]
        entries = json.loads(archive.read("data")).values()
    pickles = [x[":serialized:"] for x in entries if isinstance(x, dict) and ":serialized:" in x]
    return b"".join([*parts, *map(base64.b64decode, pickles)])


@pytest.mark.parametrize("source", ["token_file", "ADVANTAGED_TOKEN"])
def test_a_saved_model_holds_no_token_and_loads_without_it(tmp_path, monkeypatch, source):
    token_file = tmp_path / "token"
    token_file.write_text(TOKEN)
    with Server("--token-file", token_file) as guarded, monkeypatch.context() as patch:
        if source == "token_file":
            options = remote(guarded.address, token_file=token_file)
        else:
            options = remote(guarded.address)
            patch.setenv(source, TOKEN)
        model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, **options).learn(64)
        model.save(tmp_path / "model.zip", include=["rollout_buffer"])

    saved = saved_bytes(tmp_path / "model.zip")
    assert guarded.address.encode() in saved
    assert TOKEN.encode() not in saved
    token_file.unlink()
    assert PPO.load(tmp_path / "model.zip").num_timesteps == 64


def test_a_token_among_the_settings_is_refused(server):
    with pytest.raises(ValueError, match="token_file or set ADVANTAGED_TOKEN") as caught:
        PPO("MlpPolicy", "CartPole-v1", **remote(server.address, token=TOKEN))
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "has no target"), ({"address": "x"}, "has 'address'; it takes target, timeout")],
)
def test_wrong_settings_are_refused_before_training(settings, message):
    options = {"rollout_buffer_class": RemoteRolloutBuffer, "rollout_buffer_kwargs": settings}
    with pytest.raises(TypeError, match=message):
        PPO("MlpPolicy", "CartPole-v1", **options)


def test_the_wrong_twin_names_the_right_one(server):
    with pytest.raises(TypeError, match="rollout_buffer_class=RemoteDictRolloutBuffer"):
        PPO("MultiInputPolicy", dict_cartpole(), **remote(server.address))
    with pytest.raises(TypeError, match="rollout_buffer_class=RemoteRolloutBuffer"):
        PPO("MlpPolicy", "CartPole-v1", **remote(server.address, RemoteDictRolloutBuffer))
