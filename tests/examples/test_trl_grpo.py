import re

import numpy as np
import pytest
import torch
from trl import GRPOTrainer

from examples.trl_grpo import RemoteGRPOTrainer, trainer_arguments


def test_the_reward_rises(server, start_example, tmp_path):
    before = server.metric("advantaged_steps_total")
    run = start_example("trl_grpo", "--target", server.address, "--updates", 60)
    output, errors = run.communicate()
    assert run.returncode == 0, errors
    first, last = re.search(r"mean reward (\S+) at first, (\S+) at last", output).groups()
    assert float(last) > float(first) + 0.3
    assert server.metric("advantaged_steps_total") - before == 60 * 64
    assert not list(tmp_path.iterdir())


class Recording(GRPOTrainer):
    """Notes TRL's own advantages, and spoils them, so that only a replacement can equal them."""

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        self.theirs = batch["advantages"]
        return batch | {"advantages": torch.full_like(self.theirs, torch.nan)}


class Comparing(RemoteGRPOTrainer, Recording):
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        self.seen.append((batch["advantages"], self.theirs, self.scores))
        return batch


def judge(seed):
    """A reward function that often abstains, and gives one score to every completion of "a"."""
    rng = np.random.default_rng(seed)

    def score(prompts, **_):
        scores = [0.3 if prompt.endswith("a") else rng.normal() for prompt in prompts]
        return [None if rng.random() < 0.4 else each for each in scores]

    score.__name__ += str(seed)
    return score


@pytest.mark.parametrize(
    "mode",
    [
        {"scale_rewards": "group"},
        {"scale_rewards": "batch"},
        {"scale_rewards": "none"},
        {"multi_objective_aggregation": "normalize_then_sum"},
    ],
    ids=lambda mode: next(iter(mode.values())),
)
@pytest.mark.parametrize("num_generations_eval", [1, 2])
def test_the_advantages_equal_trls_own(client, tmp_path, mode, num_generations_eval):
    settings = {"num_generations": 4, "num_generations_eval": num_generations_eval}
    settings |= {"max_steps": 3, "mask_truncated_completions": True}
    arguments = trainer_arguments(str(tmp_path), 0, **settings, **mode)
    trainer = Comparing(client=client, **arguments | {"reward_funcs": [judge(0), judge(1)]})
    trainer.seen = []
    trainer.train()
    assert len(trainer.seen) == 3
    trainer.evaluate(arguments["train_dataset"].select(range(16)))
    assert len(trainer.seen) > 3

    ours, theirs, scores = map(torch.cat, zip(*trainer.seen, strict=True))
    assert set(scores.isnan().sum(dim=1).tolist()) == {0, 1, 2}
    assert theirs.abs().max() > 0.5
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
