import re

import numpy as np
import pytest
import torch

from examples.llm_tokens import GROUP_SIZE, credit, train


@pytest.fixture(scope="module")
def novice(client):
    """A half-trained model and its responses, some of which span several turns."""
    model, _ = train(client, "GAE", updates=30, seed=0)
    responses = model.generate(np.random.default_rng(0))
    assert (~responses.mask[:, :-1] & responses.mask[:, 1:]).any()
    return model, responses


def test_both_estimators_teach_the_task(server, start_example, tmp_path):
    run = start_example("llm_tokens", "--target", server.address, "--updates", 80, "--output", "to")
    output, errors = run.communicate()
    assert run.returncode == 0, errors
    for name in ("GAE", "GRPO"):
        first, last = re.search(rf"{name}: mean score (\S+) at first, (\S+) at", output).groups()
        assert float(first) < 0.1
        assert float(last) > 0.6
    assert list(tmp_path.rglob("*.png")) == [tmp_path / "to" / "llm_tokens.png"]


def test_gae_runs_over_the_models_tokens_as_if_the_tool_had_written_nothing(client, novice):
    model, responses = novice
    expected = torch.zeros(responses.mask.shape)
    values = model.values.detach()[responses.contexts]
    for row, score in enumerate(responses.scores):
        following, advantage = score, 0.0
        for token in reversed(responses.mask[row].nonzero()[:, 0]):
            advantage = following - values[row, token] + 0.95 * advantage
            expected[row, token], following = advantage, values[row, token]
    result = credit(client, "GAE", model, responses)
    assert result.advantages == pytest.approx(expected.numpy(), abs=1e-5)


def test_grpo_gives_each_of_the_models_tokens_its_responses_standing(client, novice):
    model, responses = novice
    scores = responses.scores.double().reshape(-1, GROUP_SIZE)
    standing = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)
    expected = standing.reshape(-1, 1) * responses.mask
    result = credit(client, "GRPO", model, responses)
    assert result.advantages == pytest.approx(expected.numpy(), abs=1e-5)
