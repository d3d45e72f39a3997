"""Real Gymnasium rollouts, and the advantages that they should get.

The expected numbers never see a vector environment. Each seed is played again in a plain
environment, with explicit resets, and TorchRL gets the transitions one episode at a time.
"""

from contextlib import closing
from dataclasses import dataclass
from functools import cache

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torchrl.objectives.value.functional import generalized_advantage_estimate

from advantaged.client import Rollout

LENGTH, WIDTH, TIME_LIMIT = 150, 4, 18
GAMMA, LAM = 0.99, 0.95


def critic(observation):
    """Arbitrary, but different at every state, so that a wrong bootstrap shows."""
    return 3 + 5 * np.sin(7 * np.sum(observation, dtype=np.float64))


def policy(name, observation):
    """Erratic, but a function of the state, so that a replay takes the same actions."""
    noise = np.sin(1e4 * critic(observation))
    return int(noise > 0) if name == "CartPole-v1" else np.float32([2 * noise])


@dataclass
class Recording:
    """What an actor stores from a vector environment. `values` has a row more than the rest."""

    mode: AutoresetMode
    rewards: np.ndarray
    values: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_values: np.ndarray

    def fields(self, rows):
        names = ["rewards", "values", "terminated", "truncated"]
        if self.mode != AutoresetMode.NEXT_STEP:
            names.append("final_values")
        return {name: getattr(self, name)[rows] for name in names} | {"autoreset": self.mode}

    def rollout(self, start, stop):
        fields = self.fields(slice(start, stop))
        if self.mode == AutoresetMode.NEXT_STEP:
            ended = self.terminated[start - 1] | self.truncated[start - 1]
            fields["starts_with_reset"] = ended if start else False
        return Rollout(**fields, last_values=self.values[stop])


@cache
def record(name, mode):
    options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": TIME_LIMIT}
    with closing(gym.make_vec(name, WIDTH, "sync", **options)) as envs:
        observations, _ = envs.reset(seed=list(range(WIDTH)))
        steps, values = [], [list(map(critic, observations))]
        for _ in range(LENGTH):
            actions = np.array([policy(name, observation) for observation in observations])
            observations, rewards, terminated, truncated, info = envs.step(actions)
            finals = info.get("final_obs", [None] * WIDTH)
            if mode == AutoresetMode.DISABLED and (ended := terminated | truncated).any():
                finals = observations.copy()
                observations, _ = envs.reset(options={"reset_mask": ended})
            final_values = [np.nan if final is None else critic(final) for final in finals]
            steps.append((rewards, terminated, truncated, final_values))
            values.append(list(map(critic, observations)))
        rewards, terminated, truncated, final_values = map(np.array, zip(*steps, strict=True))
    return Recording(mode, rewards, np.array(values), terminated, truncated, final_values)


@cache
def _episodes(name, seed):
    """Episodes of at least LENGTH transitions in all, each (V, V', reward, done, terminated)."""
    episodes = []
    with gym.make(name, max_episode_steps=TIME_LIMIT) as env:
        while sum(map(len, episodes)) < LENGTH:
            state, _ = env.reset(seed=None if episodes else seed)
            transitions, done = [], False
            while not done:
                after, reward, terminated, truncated, _ = env.step(policy(name, state))
                done = terminated or truncated
                transitions.append((critic(state), critic(after), reward, done, terminated))
                state = after
            episodes.append(transitions)
    return episodes


def expected(name, mode, start, stop):
    """Advantages, returns and the mask of the rows from `start` to `stop`, taken alone."""
    advantages, returns = np.zeros((2, stop - start, WIDTH))
    mask = np.zeros(advantages.shape, bool)
    settings = torch.tensor([GAMMA, LAM], dtype=torch.float64)
    for column in range(WIDTH):
        first = -start
        for episode in _episodes(name, column):
            rows = np.arange(first, first + len(episode))
            inside = (rows >= 0) & (rows < stop - start)
            first += len(episode) + (mode == AutoresetMode.NEXT_STEP)  # A reset takes a row.
            if inside.any():
                table = torch.tensor(np.array(episode)[inside].T)[..., None]
                outputs = generalized_advantage_estimate(*settings, *table[:3], *table[3:].bool())
                where = rows[inside], column
                advantages[where], returns[where] = (output.ravel() for output in outputs)
                mask[where] = True
    return advantages, returns, mask
