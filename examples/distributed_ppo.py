"""PPO with several actor processes that get their advantages from the service.

Each update, the learner sends its weights to every actor. An actor steps a Gymnasium vector
environment, has the service turn its rollout into advantages, and sends the batch back. The learner
normalizes all the batches by their merged moments, so actors may use different replicas.

Needs a running `advantaged serve`, and: pip install torch "gymnasium>=1.0" matplotlib tqdm
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from multiprocessing.connection import Connection
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters
from tqdm import tqdm

from advantaged.client import GAE, AdvantagedError, Client, Moments, Result, Rollout

WINDOW = 100  # The mean return is taken over this many episodes.


@dataclass(frozen=True)
class Settings:
    target: str = "localhost:50051"
    timeout_seconds: float = 30.0  # How long an actor waits for a server to come back.
    output: Path = Path()  # The folder for the learning curve.
    env_id: str = "CartPole-v1"  # Any with vector observations and discrete actions.
    seed: int = 1
    goal_return: float = 475.0  # Stop when the mean return reaches this,
    total_steps: int = 500_000  # or after this many steps.
    num_actors: int = 2
    num_envs: int = 8  # In each actor.
    num_steps: int = 128  # In each rollout.
    gamma: float = 0.99
    lam: float = 0.95
    reward_scale: float = 0.1  # Keeps value targets small enough for a fresh critic to reach.
    learning_rate: float = 1e-3  # Falls linearly to 0 at total_steps.
    epochs: int = 8
    minibatches: int = 8
    clip: float = 0.2
    value_weight: float = 0.5
    max_grad_norm: float = 0.5


@dataclass
class Batch:
    """One actor's rollout. Arrays are [num_steps, num_envs, ...]."""

    observations: np.ndarray
    actions: np.ndarray
    log_probs: np.ndarray
    result: Result
    episode_returns: list[float]


class Agent(nn.Module):
    def __init__(self, env_id: str) -> None:
        super().__init__()
        with gym.make(env_id) as env:
            inputs, actions = env.observation_space.shape[0], int(env.action_space.n)
        self.policy = network(inputs, actions, last_gain=0.01)
        self.critic = network(inputs, 1, last_gain=1.0)

    def forward(self, observations: Tensor) -> tuple[Categorical, Tensor]:
        return Categorical(logits=self.policy(observations)), self.critic(observations).squeeze(-1)


def network(inputs: int, outputs: int, last_gain: float) -> nn.Sequential:
    layers = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


@torch.no_grad()
def collect(settings: Settings, seed: int, agent: Agent, client: Client) -> Iterator[Batch]:
    """Rollouts without end, each by the agent's weights of the moment."""
    envs = gym.make_vec(settings.env_id, settings.num_envs, vectorization_mode="sync")
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    observation, _ = envs.reset(seed=seed)
    just_ended = np.zeros(settings.num_envs, bool)
    while True:
        rows, episode_returns = [], []
        for _ in range(settings.num_steps):
            policy, value = agent(torch.as_tensor(observation, dtype=torch.float32))
            action = policy.sample()
            following, reward, terminated, truncated, info = envs.step(action.numpy())
            log_prob = policy.log_prob(action)
            rows.append((observation, action, log_prob, value, reward, terminated, truncated))
            observation = following
            if "episode" in info:
                episode_returns += info["episode"]["r"][info["_episode"]].tolist()

        observations, actions, log_probs, values, rewards, terminated, truncated = map(
            np.stack, zip(*rows, strict=True)
        )
        _, last_values = agent(torch.as_tensor(observation, dtype=torch.float32))
        # By default, Gymnasium spends the step after an episode's end on the reset. Told so, the
        # service masks that row, and bootstraps a time limit from its value. The mode is not read
        # from `envs.metadata`, which environments share before Gymnasium 1.4.
        rollout = Rollout(
            rewards=rewards * settings.reward_scale,
            values=values,
            last_values=last_values,
            terminated=terminated,
            truncated=truncated,
            autoreset="next_step",
            starts_with_reset=just_ended,
        )
        result = client.compute(rollout, GAE(gamma=settings.gamma, lam=settings.lam))
        just_ended = terminated[-1] | truncated[-1]
        yield Batch(observations, actions, log_probs, result, episode_returns)


def run_actor(settings: Settings, rank: int, client: Client, learner: Connection) -> None:
    """Answer each set of weights with a batch, until the learner hangs up."""
    seed = (settings.seed * settings.num_actors + rank) * settings.num_envs
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    agent = Agent(settings.env_id)
    batches = collect(settings, seed, agent, client)
    with client, suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            vector_to_parameters(torch.from_numpy(learner.recv()), agent.parameters())
            try:
                learner.send(next(batches))
            except AdvantagedError as error:
                learner.send(error)


@contextmanager
def start_actors(settings: Settings) -> Iterator[list[Connection]]:
    # gRPC does not survive a fork, so actors are spawned. Each gets its own copy of the client.
    context = multiprocessing.get_context("spawn")
    client = Client(settings.target, timeout=settings.timeout_seconds)
    pipes, processes = [], []
    try:
        for rank in range(settings.num_actors):
            ours, theirs = context.Pipe()
            process = context.Process(target=run_actor, args=(settings, rank, client, theirs))
            process.start()
            theirs.close()
            pipes.append(ours)
            processes.append(process)
        yield pipes
    finally:
        for pipe in pipes:
            pipe.close()
        for process in processes:
            process.join()


def gather(actors: list[Connection], agent: Agent) -> list[Batch]:
    weights = parameters_to_vector(agent.parameters()).detach().numpy()
    for actor in actors:
        actor.send(weights)
    replies = [actor.recv() for actor in actors]
    for reply in replies:
        if isinstance(reply, AdvantagedError):
            raise reply
    return replies


def training_data(batches: list[Batch]) -> list[Tensor]:
    """The real steps of all actors, with advantages normalized as if they were one batch."""
    moments = Moments.merge(batch.result.moments for batch in batches)
    parts = []
    for batch in batches:
        result = batch.result.normalized(moments)
        observations = batch.observations.astype(np.float32)
        arrays = observations, batch.actions, batch.log_probs, result.advantages, result.returns
        parts.append([array[result.mask] for array in arrays])
    return [torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True)]


def update(
    settings: Settings, agent: Agent, optimizer: torch.optim.Optimizer, batches: list[Batch]
) -> None:
    observations, actions, log_probs, advantages, returns = training_data(batches)
    for _ in range(settings.epochs):
        for rows in torch.randperm(len(actions)).tensor_split(settings.minibatches):
            policy, values = agent(observations[rows])
            ratio = (policy.log_prob(actions[rows]) - log_probs[rows]).exp()
            clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
            policy_loss = -torch.min(ratio * advantages[rows], clipped * advantages[rows]).mean()
            value_loss = (values - returns[rows]).square().mean()
            optimizer.zero_grad()
            (policy_loss + settings.value_weight * value_loss).backward()
            clip_grad_norm_(agent.parameters(), settings.max_grad_norm)
            optimizer.step()


def train(settings: Settings) -> list[tuple[int, float]]:
    """The learning curve: the steps taken and the mean return, after each rollout."""
    torch.set_num_threads(1)
    torch.manual_seed(settings.seed)
    agent = Agent(settings.env_id)
    optimizer = torch.optim.Adam(agent.parameters(), settings.learning_rate, eps=1e-5)
    steps, episode_returns, curve = 0, [], []
    with start_actors(settings) as actors, tqdm(total=settings.total_steps, unit="step") as bar:
        while steps < settings.total_steps:
            batches = gather(actors, agent)
            remaining = 1 - steps / settings.total_steps
            optimizer.param_groups[0]["lr"] = settings.learning_rate * remaining
            update(settings, agent, optimizer, batches)

            steps += sum(batch.result.moments.count for batch in batches)
            episode_returns += [total for batch in batches for total in batch.episode_returns]
            bar.update(min(steps, settings.total_steps) - bar.n)
            if episode_returns:
                mean_return = float(np.mean(episode_returns[-WINDOW:]))
                curve.append((steps, mean_return))
                bar.set_postfix(mean_return=f"{mean_return:.1f}")
                if len(episode_returns) >= WINDOW and mean_return >= settings.goal_return:
                    break
    return curve


def plot(settings: Settings, curve: list[tuple[int, float]]) -> Figure:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*curve, strict=True), label=f"seed {settings.seed}")
    axes.axhline(settings.goal_return, color="gray", ls="--", label="goal")
    axes.set_title(f"PPO on {settings.env_id}, {settings.num_actors} actors")
    axes.set(xlabel="environment steps", ylabel=f"mean return, last {WINDOW} episodes")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for field in fields(Settings):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=field.type, default=field.default, help="[%(default)s]")
    settings = Settings(**vars(parser.parse_args()))
    settings.output.mkdir(parents=True, exist_ok=True)

    started = time.monotonic()
    try:
        curve = train(settings)
    except AdvantagedError as error:
        sys.exit(str(error))
    if not curve:
        sys.exit("no episode ended; raise --total-steps")
    steps, mean_return = curve[-1]
    print(f"mean return {mean_return:.1f} after {steps} steps, {time.monotonic() - started:.0f} s")
    picture = settings.output / "distributed_ppo.png"
    plot(settings, curve).savefig(picture, dpi=110)
    print(f"wrote {picture}")


if __name__ == "__main__":
    main()
