"""Token-level GAE and GRPO on multi-turn responses with tool output between the turns.

The prompt is a letter. The model must write `call` and that letter, read the tool's output, call
the tool on the letter that ends the output, and `say` the letter that ends the second
output. A wrong turn ends the response, whose one score is the share of turns that were right.

A table of logits stands in for the language model, so nothing is downloaded. The batches are
those of real RLHF: [B, T], padded, with a mask that is True on the model's own tokens.

Needs a running `advantaged serve`, and: pip install torch matplotlib
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from advantaged.client import GAE, GRPO, AdvantagedError, Client, Result, Rollout

VOCABULARY = ("a", "b", "c", "call", "say")  # What the model can write.
LETTERS = 3
VERBS = ("call", "call", "say")  # The right first token of each turn.
MAX_CHATTER = 3  # A tool writes up to this many tokens before its letter.
MAX_TOKENS = 2 * len(VERBS) + (len(VERBS) - 1) * (MAX_CHATTER + 1)
CONTEXTS = (len(VERBS), 2, LETTERS)  # The model sees its turn, its place in it and the last letter.

PROMPTS = 16
GROUP_SIZE = 8
ESTIMATORS = {"GAE": GAE(gamma=1.0, lam=0.95), "GRPO": GRPO(group_size=GROUP_SIZE)}


@dataclass
class Responses:
    text: list[list[str]]
    tokens: Tensor  # [B, T]
    contexts: Tensor  # [B, T]
    mask: Tensor  # [B, T]: False on tool output and padding.
    scores: Tensor  # [B]
    prompt_ids: np.ndarray  # [B]


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(np.prod(CONTEXTS), len(VOCABULARY)))
        self.values = torch.nn.Parameter(torch.zeros(np.prod(CONTEXTS)))

    def generate(self, rng: np.random.Generator) -> Responses:
        """GROUP_SIZE responses to each of PROMPTS prompts."""
        prompt_ids = np.repeat(np.arange(PROMPTS), GROUP_SIZE)
        prompts = rng.integers(LETTERS, size=PROMPTS)[prompt_ids]
        shape = len(prompts), MAX_TOKENS
        tokens, contexts, mask = np.zeros(shape, int), np.zeros(shape, int), np.zeros(shape, bool)
        scores = np.zeros(len(prompts), np.float32)
        text: list[list[str]] = [[] for _ in prompts]
        logits = self.logits.detach().numpy()
        for row, (letter, words) in enumerate(zip(prompts, text, strict=True)):
            for turn, verb in enumerate(VERBS):
                for place in range(2):
                    context = np.ravel_multi_index((turn, place, letter), CONTEXTS)
                    token = np.argmax(logits[context] + rng.gumbel(size=len(VOCABULARY)))
                    at = row, len(words)
                    tokens[at], contexts[at], mask[at] = token, context, True
                    words.append(VOCABULARY[token])
                if words[-2:] != [verb, VOCABULARY[letter]]:
                    break
                scores[row] = (turn + 1) / len(VERBS)
                if verb == "call":
                    letter = rng.integers(LETTERS)
                    words += ["…"] * rng.integers(MAX_CHATTER + 1) + [VOCABULARY[letter]]
        return Responses(text, *map(torch.from_numpy, (tokens, contexts, mask, scores)), prompt_ids)


def credit(
    client: Client, name: str, model: Model, responses: Responses, *, normalize: bool = False
) -> Result:
    """An advantage for each of the model's tokens, and 0 elsewhere."""
    mask, scores = responses.mask, responses.scores
    if name == "GAE":
        values = model.values[responses.contexts]  # Whatever lies under the mask is ignored.
        rollout = Rollout.from_responses(mask=mask, scores=scores, values=values)
    else:
        rollout = Rollout.from_responses(mask=mask, scores=scores, groups=responses.prompt_ids)
    return client.compute(rollout, ESTIMATORS[name], normalize=normalize)


def train(client: Client, name: str, updates: int, seed: int) -> tuple[Model, list[float]]:
    """The trained model, and the mean score of each batch on the way."""
    rng = np.random.default_rng(seed)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    curve = []
    for _ in range(updates):
        responses = model.generate(rng)
        # GRPO has scaled each group already.
        result = credit(client, name, model, responses, normalize=name == "GAE")
        policy = torch.distributions.Categorical(logits=model.logits[responses.contexts])
        losses = -policy.log_prob(responses.tokens) * torch.from_numpy(result.advantages)
        if name == "GAE":
            losses += (model.values[responses.contexts] - torch.from_numpy(result.returns)) ** 2
        optimizer.zero_grad()
        losses[torch.from_numpy(result.mask)].mean().backward()
        optimizer.step()
        curve.append(float(responses.scores.mean()))
    return model, curve


def draw_group(axes: Axes, name: str, responses: Responses, result: Result) -> None:
    """The group whose scores differ most, each token with its advantage."""
    group = int(responses.scores.reshape(PROMPTS, GROUP_SIZE).std(dim=1).argmax())
    rows = sorted(np.flatnonzero(responses.prompt_ids == group), key=lambda r: -responses.scores[r])
    advantages = np.ma.array(result.advantages[rows], mask=~result.mask[rows])
    limit = 1.7 * np.abs(advantages).max() + 1e-6  # Pale enough to write on.
    axes.imshow(advantages, colormaps["RdBu"], vmin=-limit, vmax=limit, aspect="auto")
    for y, row in enumerate(rows):
        for x, word in enumerate(responses.text[row]):
            if result.mask[row, x]:
                word += f"\n{result.advantages[row, x]:+.2f}"
            else:
                axes.fill_between([x - 0.5, x + 0.5], y - 0.5, y + 0.5, color="0.8", lw=0)
            axes.text(x, y, word, ha="center", va="center", fontsize=8)
    axes.hlines(np.arange(GROUP_SIZE - 1) + 0.5, -0.5, MAX_TOKENS, color="white", lw=2)
    axes.set_xlim(-0.5, max(len(responses.text[row]) for row in rows) - 0.5)
    axes.set_yticks(range(GROUP_SIZE), [f"{responses.scores[row]:.2f}" for row in rows])
    axes.set(title=f"{name} advantages in one group", ylabel="score of the response")
    axes.set_xlabel("token (gray: tool output; blank: padding)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="localhost:50051")
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for the picture")
    parser.add_argument("--updates", type=int, default=150)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.updates < 1:
        parser.error("--updates must be 1 or more")
    options.output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    figure = Figure(figsize=(12, 6.8), layout="constrained")
    panels = figure.subplot_mosaic([["curves"] * 2, list(ESTIMATORS)], height_ratios=[2, 3])
    try:
        with Client(options.target) as client:
            # A model that is still learning writes responses that differ, which shows more.
            novice, _ = train(client, "GAE", options.updates // 5, options.seed)
            responses = novice.generate(np.random.default_rng(options.seed))
            for name in ESTIMATORS:
                _, curve = train(client, name, options.updates, options.seed)
                print(f"{name}: mean score {curve[0]:.2f} at first, {curve[-1]:.2f} at last")
                panels["curves"].plot(curve, label=name)
                draw_group(panels[name], name, responses, credit(client, name, novice, responses))
    except AdvantagedError as error:
        sys.exit(str(error))
    panels["curves"].set(title="Learning to call the tool", xlabel="update", ylabel="mean score")
    panels["curves"].legend()
    picture = options.output / "llm_tokens.png"
    figure.savefig(picture, dpi=100)
    print(f"wrote {picture}")


if __name__ == "__main__":
    main()
