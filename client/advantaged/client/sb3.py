"""Rollout buffers through which Stable-Baselines3 gets its advantages from the service.

Pass one to PPO or A2C as `rollout_buffer_class`, with the settings of a `Client`, `target` among
them, as `rollout_buffer_kwargs`.
"""

import inspect
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from advantaged.client.blocking import Client
from advantaged.client.extras import needs_extra
from advantaged.model import GAE, Rollout

with needs_extra("sb3"):
    import torch
    from gymnasium import spaces
    from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer


class RemoteRolloutBuffer(RolloutBuffer):
    """SB3's `RolloutBuffer`, with GAE computed by the service."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
        **settings: Any,
    ) -> None:
        """Take SB3's arguments, then `target` and any other setting of `Client` but `token`."""
        _check_settings(settings)
        is_dict = isinstance(observation_space, spaces.Dict)
        if is_dict != isinstance(self, DictRolloutBuffer):
            right = RemoteDictRolloutBuffer if is_dict else RemoteRolloutBuffer
            raise TypeError(
                f"the observation space is a {type(observation_space).__name__}; "
                f"pass rollout_buffer_class={right.__name__}"
            )
        self._settings = settings
        super().__init__(
            buffer_size, observation_space, action_space, device, gae_lambda, gamma, n_envs
        )

    @cached_property
    def client(self) -> Client:
        """Made on first use, so that a model loads where its token and TLS files are absent."""
        return Client(**self._settings)

    def __getstate__(self) -> dict[str, Any]:
        # Unpickling a client would read those files.
        return {name: value for name, value in vars(self).items() if name != "client"}

    def compute_returns_and_advantage(self, last_values: torch.Tensor, dones: NDArray[Any]) -> None:
        # SB3's collector has added γ·V(final) to the reward at each time limit, so every episode
        # end is a termination here.
        rollout = Rollout.from_episode_starts(
            rewards=self.rewards,
            values=self.values,
            episode_starts=self.episode_starts,
            last_values=last_values,
            last_dones=dones,
            autoreset="same_step",
        )
        result = self.client.compute(rollout, GAE(gamma=self.gamma, lam=self.gae_lambda))
        self.advantages, self.returns = result.advantages, result.returns


class RemoteDictRolloutBuffer(RemoteRolloutBuffer, DictRolloutBuffer):
    """The same for Dict observations, as with "MultiInputPolicy"."""


def _check_settings(settings: dict[str, Any]) -> None:
    if settings.get("token") is not None:
        raise ValueError(
            "rollout_buffer_kwargs has a token, which model.save() would write into the model; "
            "pass token_file or set ADVANTAGED_TOKEN"
        )
    known = [name for name in inspect.signature(Client).parameters if name != "token"]
    for name in settings:
        if name not in (*known, "token"):
            raise TypeError(f"rollout_buffer_kwargs has {name!r}; it takes {', '.join(known)}")
    if "target" not in settings:
        raise TypeError('rollout_buffer_kwargs has no target; pass {"target": "host:50051"}')
