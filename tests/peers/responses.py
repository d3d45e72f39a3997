"""Token batches as verl holds them: ragged, with tool output between the turns."""

from dataclasses import dataclass

import numpy as np
import torch

ROWS, TOKENS = 48, 96


@dataclass
class VerlBatch:
    attention_mask: torch.Tensor
    response_mask: torch.Tensor
    scores: torch.Tensor
    kl_rewards: torch.Tensor
    values: torch.Tensor
    uid: np.ndarray

    @classmethod
    def of(cls, seed, *, hidden_scores):
        """With `hidden_scores`, some responses end in tool output and some are masked whole."""
        rng = np.random.default_rng(seed)
        lengths = rng.integers(1, TOKENS + 1, ROWS)
        attended = np.arange(TOKENS) < lengths[:, None]
        mask = attended & (np.cumsum(rng.random((ROWS, TOKENS)) < 0.1, axis=1) % 2 == 0)
        # Groups differ in size, and their rows are not adjacent.
        groups = np.concatenate([np.arange(16) % 8, rng.integers(8, size=ROWS - 16)])
        if hidden_scores:
            mask[-4:] = False
            assert not mask[np.arange(ROWS), lengths - 1][:-4].all()
        else:
            mask[np.arange(ROWS), lengths - 1] = True
        kl_rewards, values = rng.standard_normal((2, ROWS, TOKENS), np.float32)
        return cls(
            torch.tensor(attended).long(),
            torch.tensor(mask).long(),
            torch.tensor(rng.standard_normal(ROWS, np.float32)),
            torch.tensor(0.05 * kl_rewards * mask),
            torch.tensor(values),
            np.array([f"prompt-{group}" for group in groups], object),
        )

    @property
    def token_level_rewards(self):
        """Each score is on its row's last attended token."""
        rewards = self.kl_rewards.clone()
        rewards[torch.arange(ROWS), self.attention_mask.sum(dim=1) - 1] += self.scores
        return rewards

    def arguments(self):
        """What verl's trainer passes to a registered estimator, but for `config`."""
        return {
            "token_level_rewards": self.token_level_rewards,
            "response_mask": self.response_mask,
            "index": self.uid,
        }
