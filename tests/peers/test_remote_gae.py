"""RemoteGAE against TorchRL's GAE module, on batches from real collectors."""

import copy
from functools import cache

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, InitTracker, ParallelEnv, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import GRUModule
from torchrl.objectives.value import GAE

from advantaged.client import AuthenticationError, InvalidRolloutError
from advantaged.client.torchrl import RemoteGAE

STEPS = 40


def one():
    return TransformedEnv(GymEnv("CartPole-v1"), StepCounter(14)).append_transform(InitTracker())


ENVIRONMENTS = {
    "one": one,
    "parallel": lambda: ParallelEnv(2, one, mp_start_method="spawn"),
    "nested": lambda: SerialEnv(2, lambda: SerialEnv(3, one)),
}


@cache
def collected(kind):
    torch.manual_seed(0)
    env = ENVIRONMENTS[kind]()
    env.set_seed(0)
    frames = STEPS * env.batch_size.numel()
    collector = Collector(env, frames_per_batch=frames, total_frames=frames)
    [batch] = collector
    collector.shutdown()
    assert (batch["next", "done"] & ~batch["next", "terminated"]).any()
    return batch


@pytest.fixture(params=ENVIRONMENTS)
def batch(request):
    return collected(request.param).clone()


def critic(inputs=4, reads="observation"):
    torch.manual_seed(0)
    return TensorDictModule(torch.nn.Linear(inputs, 1), [reads], ["state_value"])


@pytest.fixture
def pair(server):
    def make(**options):
        options = {"gamma": 0.98, "lmbda": 0.9, "value_network": critic()} | options
        return RemoteGAE(target=server.address, **options), GAE(**options)

    return make


def assert_same(modules, batch, **call):
    """Everything that each module leaves in the batch."""
    ours, theirs = (module(batch.clone(), **call).flatten_keys() for module in modules)
    assert theirs[modules[1].advantage_key].abs().max() > 0.5
    torch.testing.assert_close(
        ours.to_dict(), theirs.to_dict(), atol=5e-5, rtol=1e-5, equal_nan=True
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"average_gae": True},
        {"shifted": True},
        {"shifted": True, "shifted_budget": 8, "average_gae": True},
        {"auto_reset_env": True},
        {"vectorized": True, "num_chunks": 2},
    ],
    ids=str,
)
def test_options(server, pair, batch, options):
    before = server.metric("advantaged_steps_total")
    assert_same(pair(**options), batch)
    assert server.metric("advantaged_steps_total") > before


def test_one_environment_is_one_trajectory(pair):
    never = torch.zeros(3, 1, dtype=torch.bool)
    after = {"reward": torch.ones(3, 1), "state_value": torch.zeros(3, 1), "done": never}
    batch = TensorDict({"state_value": torch.zeros(3, 1), "next": after}, [3])
    ours, _ = pair(gamma=1, lmbda=1, value_network=None)
    assert ours(batch)["value_target"].tolist() == [[3], [2], [1]]


def test_time_is_found_by_name_or_by_argument(pair):
    batch = collected("nested").permute(2, 0, 1).clone()
    assert batch.names[0] == "time"
    assert_same(pair(), batch)
    batch.names = None
    assert_same(pair(time_dim=0), batch)
    assert_same(pair(), batch, time_dim=-3)
    assert_same(pair(), batch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_stored_values_of_several_agents_under_other_keys(pair, batch, dtype):
    shape = (*batch.shape, 3, 1)
    for key in ("v", ("next", "v"), ("next", "reward")):
        batch[key] = torch.randn(shape, dtype=dtype)
    for key in (("next", "done"), ("next", "terminated")):
        batch[key] = batch[key][..., None].expand(shape)
    modules = pair(value_network=None)
    for module in modules:
        module.set_keys(value="v", advantage="a")
    assert_same(modules, batch)


def test_a_valid_key_and_groups(pair, batch):
    modules = pair(average_gae=True, group_key="task")
    batch["task"] = torch.randint(2, batch.shape)
    batch["real"] = torch.rand(batch.shape) < 0.8
    batch["next", "reward"][~batch["real"]] = torch.nan
    for module in modules:
        module.set_keys(valid="real")
    assert_same(modules, batch)


def test_steps_to_next_obs(pair, batch):
    batch["steps_to_next_obs"] = torch.randint(1, 4, batch.shape)
    assert_same(pair(), batch)


def test_a_target_network(pair, batch):
    params = TensorDict.from_module(critic())
    target_params = params.detach().apply(lambda weights: weights + 0.5)
    modules = pair()
    assert_same(modules, batch, params=params, target_params=target_params)
    ours, theirs = (m.value_estimate(batch.clone(), params, target_params) for m in modules)
    torch.testing.assert_close(ours, theirs, atol=5e-5, rtol=1e-5)


def test_skip_existing(pair, batch):
    batch["state_value"], batch["next", "state_value"] = torch.randn(2, *batch.shape, 1)
    assert_same(pair(skip_existing=True), batch)


def test_a_recurrent_critic(server):
    batch = collected("parallel").clone()
    memory = GRUModule(4, 8, in_key="observation", out_key="memory", default_recurrent_mode=True)
    for key in ("recurrent_state", ("next", "recurrent_state")):
        batch[key] = torch.zeros(*batch.shape, 1, 8)
    network = TensorDictSequential(memory, critic(8, "memory"))
    options = {"gamma": 0.98, "lmbda": 0.9, "value_network": network}
    ours = RemoteGAE.for_recurrent(target=server.address, **options)
    assert_same([ours, GAE.for_recurrent(**options)], batch)


def test_a_copy_takes_tensors_by_keyword(pair):
    batch, (ours, theirs) = collected("one"), pair()
    tensors = {f"next_{key}": batch["next", key] for key in ("reward", "done", "terminated")}
    tensors |= {
        "observation": batch["observation"],
        "next_observation": batch["next", "observation"],
    }
    batched = {name: tensor[None] for name, tensor in tensors.items()}
    torch.testing.assert_close(copy.deepcopy(ours)(**batched), theirs(**batched))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"differentiable": True}, ValueError, "no gradient can pass"),
        ({"token": "secret"}, ValueError, "pass token_file"),
        ({"token_file": "no-such-file"}, AuthenticationError, "token_file"),
        ({"lam": 0.9}, TypeError, "lam"),
    ],
)
def test_what_it_cannot_honour_is_refused(pair, options, error, message):
    with pytest.raises(error, match=message):
        pair(**options)


def test_a_termination_that_is_not_done_is_refused(pair):
    batch = collected("one").clone()
    batch["next", "terminated"][0] = True
    with pytest.raises(ValueError, match="'terminated' is set where 'done' is not"):
        pair()[0](batch)


def test_a_nan_is_refused_at_its_index(pair):
    batch = collected("nested").clone()
    batch["next", "reward"][1, 2, 7] = torch.nan
    with pytest.raises(InvalidRolloutError, match=r"rewards\[1, 2, 7, 0\]"):
        pair()[0](batch)
