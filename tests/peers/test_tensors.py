"""Real torch tensors and JAX arrays, in every field, give what NumPy arrays give."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from advantaged.client import GAE, GRPO, InvalidRolloutError, Result, Rollout, VTrace

T, N = 12, 6


def _strided(array):
    return torch.tensor(np.stack([array.T, array.T], -1))[..., 0].t()


def _in_a_graph(array, dtype=torch.float32):
    return torch.tensor(array, dtype=dtype, requires_grad=True) * 1


FORMS = {
    "torch": torch.tensor,
    "torch with gradients": _in_a_graph,
    "torch parameter": lambda array: torch.nn.Parameter(torch.tensor(array).float()),
    "torch bfloat16": lambda array: _in_a_graph(array, torch.bfloat16),
    "torch float16": lambda array: torch.tensor(array).half(),
    "torch non-contiguous": _strided,
    "list of torch steps": lambda array: list(_in_a_graph(array, torch.bfloat16)),
    "jax": jnp.asarray,
    "jax bfloat16": lambda array: jnp.asarray(array, jnp.bfloat16),
    "jax float16": lambda array: jnp.asarray(array, jnp.float16),
    "list of jax steps": lambda array: list(jnp.asarray(array, jnp.bfloat16)),
}


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


def numbers(seed, *shape):
    """Multiples of 1/16, which half precision holds exactly. It does not hold the results."""
    return np.random.default_rng(seed).integers(-32, 33, shape).astype(np.float32) / 16


def flags(seed, rate, *shape):
    return np.random.default_rng(seed).random(shape) < rate


def fractions(seed, *shape):
    return 1 - np.abs(numbers(seed, *shape)) / 8


def converted(form, arrays):
    return {name: form(array) for name, array in arrays.items()}


def assert_identical(result, expected):
    assert expected.advantages.any()
    for name in ("advantages", "returns", "mask"):
        assert type(getattr(result, name)) is np.ndarray
        np.testing.assert_array_equal(getattr(result, name), getattr(expected, name), strict=True)


PER_STEP = {
    "rewards": numbers(0, T, N),
    "values": numbers(1, T, N),
    "final_values": numbers(2, T, N),
    "log_ratios": numbers(3, T, N),
    "terminated": flags(4, 0.1, T, N),
    "truncated": flags(5, 0.1, T, N),
    "mask": flags(6, 0.8, T, N),
    "loss_mask": flags(11, 0.8, T, N),
}
CHOICES = {"autoreset": "same_step", "masked_rewards": "carry"}
LAST_VALUES = numbers(7, N)
GROUPS = np.array([7, 2, 7, 2, 2, 7])


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_every_field_and_setting(api, form, autoreset):
    fields = PER_STEP | {"last_values": LAST_VALUES}
    if autoreset == "next_step":
        fields["starts_with_reset"] = flags(8, 0.5, N)
    settings = {"gamma": fractions(9, T, N), "lam": fractions(10, 1, N)}
    choices = CHOICES | {"autoreset": autoreset}
    rollout = Rollout(**converted(form, fields), **choices)
    assert_identical(
        api.compute(rollout, VTrace(**converted(form, settings))),
        api.compute(Rollout(**fields, **choices), VTrace(**settings)),
    )


@pytest.mark.parametrize("scalar", [_in_a_graph, FORMS["torch bfloat16"], FORMS["jax bfloat16"]])
def test_scalars(client, scalar):
    def compute(number):
        rollout = Rollout(**PER_STEP, last_values=number(1.5), **CHOICES)
        return client.compute(rollout, GAE(number(0.875), number(0.5), number(0.75)))

    assert_identical(compute(scalar), compute(float))


def test_responses_with_groups(api, form):
    mask = flags(0, 0.7, N, T)
    fields = {"mask": mask, "scores": numbers(1, N), "token_rewards": numbers(2, N, T) * mask}
    fields |= {"values": numbers(3, N, T), "groups": GROUPS}
    assert_identical(
        api.compute(Rollout.from_responses(**converted(form, fields)), GRPO(group_size=3)),
        api.compute(Rollout.from_responses(**fields), GRPO(group_size=3)),
    )


@pytest.mark.parametrize("estimator", [GAE(1, 0.5), GRPO()], ids=["GAE", "GRPO"])
def test_every_argument_of_responses(api, form, estimator):
    trajectories = np.array([0, 0, 1, 2, 2, 3])
    fields = {
        "mask": flags(0, 0.7, N, T),
        "scores": numbers(1, 4, 2)[trajectories],
        "weights": np.float32([1, 0.5]),
        "values": numbers(2, N, T),
        "groups": trajectories // 2,
        "loss_mask": flags(3, 0.8, N, T),
        "trajectories": trajectories,
        "turns": np.cumsum(flags(4, 0.3, N, T), axis=1),
    }
    if isinstance(estimator, GAE):
        fields |= {"truncated": trajectories == 1, "last_values": LAST_VALUES}
    assert_identical(
        api.compute(Rollout.from_responses(**converted(form, fields)), estimator),
        api.compute(Rollout.from_responses(**fields), estimator),
    )


@pytest.mark.parametrize(
    ("constructor", "own_fields"),
    [
        (
            Rollout.from_next_values,
            {"next_values": numbers(2, T, N), "truncated": flags(3, 0.2, T, N)},
        ),
        (
            Rollout.from_episode_starts,
            {
                "episode_starts": flags(3, 0.2, T, N),
                "last_values": LAST_VALUES[:, None],
                "last_dones": flags(4, 0.5, N),
            },
        ),
    ],
    ids=["from_next_values", "from_episode_starts"],
)
def test_constructors(client, form, constructor, own_fields):
    fields = {"rewards": numbers(0, T, N), "values": numbers(1, T, N)} | own_fields
    assert_identical(
        client.compute(constructor(**converted(form, fields), autoreset="same_step"), GAE()),
        client.compute(constructor(**fields, autoreset="same_step"), GAE()),
    )


def test_streamed_steps(client, form):
    def streamed(form):
        with client.stream(VTrace(), batch_shape=torch.Size([N])) as stream:
            results = []
            for row in range(T):
                fields = {name: form(array[row]) for name, array in PER_STEP.items()}
                results += stream.step(**fields, **CHOICES)
            return Result.concat(results + stream.flush(form(LAST_VALUES)))

    assert_identical(streamed(form), streamed(np.asarray))


def test_a_nan_is_refused_at_its_index(client, form):
    values = numbers(1, T, N)
    values[5, 2] = np.nan
    rollout = Rollout(rewards=form(numbers(0, T, N)), values=form(values), last_values=0)
    with pytest.raises(InvalidRolloutError) as caught:
        client.compute(rollout, GAE())
    assert (caught.value.field, caught.value.index) == ("values", (5, 2))


def test_float64_tensors_keep_their_precision(api):
    rewards = torch.tensor([1e-12, 1.0], dtype=torch.float64)
    rollout = Rollout(rewards=rewards, values=torch.zeros_like(rewards), last_values=0)
    assert api.compute(rollout, GAE(1, 1)).advantages.tolist() == [1 + 1e-12, 1]


def test_tensors_and_their_graph_are_left_alone(api):
    weight = torch.ones((), requires_grad=True)
    fields = converted(torch.tensor, PER_STEP)
    fields["values"] = fields["values"] * weight
    rollout = Rollout(**fields, last_values=0, **CHOICES)
    result = api.compute(rollout, GAE(), normalize=True)
    for name, tensor in fields.items():
        np.testing.assert_array_equal(tensor.detach(), PER_STEP[name])
    (fields["values"] * torch.from_numpy(result.returns)).sum().backward()
    assert weight.grad.item() == pytest.approx((PER_STEP["values"] * result.returns).sum(), 1e-5)
