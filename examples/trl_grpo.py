"""TRL's GRPOTrainer, with its advantages from the service.

A one-layer Llama with random weights learns to repeat the letter in its prompt. Nothing is
downloaded. To train your own model, copy `RemoteGRPOTrainer`.

Needs a running `advantaged serve`, and: pip install "trl==1.21.*"
"""

import argparse
import sys
import tempfile

import numpy as np
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

from advantaged.client import GDPO, GRPO, AdvantagedError, Client, Rollout

LETTERS = ["a", "b", "c", "d"]
VOCABULARY = ["<pad>", "<eos>", "repeat", *LETTERS]
LENGTH = 4  # The most tokens in a completion.
EPS = 1e-4  # What TRL adds to every standard deviation.


class RemoteGRPOTrainer(GRPOTrainer):
    """TRL has no public hook for advantages, so this overrides two of its own methods."""

    def __init__(self, *args, client: Client, **kwargs) -> None:
        super().__init__(*args, **kwargs)
        self.client = client

    def _calculate_rewards(self, *args, **kwargs) -> torch.Tensor:
        # These are [completions, functions] from all processes, with NaN where one returned None.
        self.scores = super()._calculate_rewards(*args, **kwargs)
        return self.scores

    def _generate_and_score_completions(self, inputs: list[dict]) -> dict:
        batch = super()._generate_and_score_completions(inputs)
        by_process = self.remote_advantages().reshape(self.accelerator.num_processes, -1)
        batch["advantages"] = self.scores.new_tensor(by_process[self.accelerator.process_index])
        return batch

    def remote_advantages(self) -> np.ndarray:
        size = self.num_generations if self.model.training else self.num_generations_eval
        rollout = Rollout.from_responses(
            scores=self.scores,
            weights=self.reward_weights,
            skip_nan=True,
            groups=np.arange(len(self.scores)) // size,
        )
        if self.multi_objective_aggregation == "sum_then_normalize":
            scale = {"group": True, "batch": "batch", "none": False}[self.scale_rewards]
            return self.client.compute(rollout, GRPO(scale, size, eps=EPS)).advantages
        # Each group's mean is 0 already. `normalize=True` would add 1e-8 to the std, not TRL's EPS.
        result = self.client.compute(rollout, GDPO(size, eps=EPS))
        return result.advantages / (result.moments.std + EPS)


def repeats(prompts: list[str], completions: list[str], **_) -> list[float]:
    """The share of LENGTH tokens that are the prompt's letter."""
    pairs = zip(prompts, completions, strict=True)
    return [completion.split().count(prompt[-1]) / LENGTH for prompt, completion in pairs]


def only_letters(completions: list[str], **_) -> list[float | None]:
    """A judge of form, which abstains on an empty completion."""
    return [float("repeat" not in text) if text else None for text in completions]


def trainer_arguments(output_dir: str, seed: int, **settings) -> dict:
    """A new model and its task. `settings` override those of the GRPOConfig."""
    set_seed(seed)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokens = {"pad_token": "<pad>", "eos_token": "<eos>"}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    architecture = LlamaConfig(vocab_size=len(VOCABULARY), num_hidden_layers=1, **sizes, **ids)
    defaults = {
        "per_device_train_batch_size": 64,
        "num_generations": 8,
        "max_completion_length": LENGTH,
        "reward_weights": [1.0, 0.2],
        "learning_rate": 5e-3,
        "logging_steps": 10,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "bf16": False,
    }
    return {
        "model": LlamaForCausalLM(architecture),
        "processing_class": PreTrainedTokenizerFast(tokenizer_object=words, **tokens),
        "reward_funcs": [repeats, only_letters],
        "train_dataset": Dataset.from_dict({"prompt": [f"repeat {x}" for x in LETTERS * 16]}),
        "args": GRPOConfig(output_dir, seed=seed, **defaults | settings),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="localhost:50051")
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.updates < 20:
        parser.error("--updates must be 20 or more")
    torch.set_num_threads(1)

    with Client(options.target) as client, tempfile.TemporaryDirectory() as folder:
        arguments = trainer_arguments(folder, options.seed, max_steps=options.updates)
        trainer = RemoteGRPOTrainer(client=client, **arguments)
        try:
            trainer.train()
        except AdvantagedError as error:
            sys.exit(str(error))
    curve = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    print(f"mean reward {curve[0]:.2f} at first, {curve[-1]:.2f} at last")


if __name__ == "__main__":
    main()
