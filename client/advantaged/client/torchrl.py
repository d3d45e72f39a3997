"""A stand-in for TorchRL's `GAE` module that gets its advantages from the service.

TorchRL has no hook around the recursion alone. So that recurrent critics, `shifted` and
`average_gae` mean exactly what they mean there, the steps before and after it are TorchRL's own
protected methods, which is why the extra allows one minor version.
"""

import inspect
from contextlib import nullcontext
from typing import Any

from advantaged import model
from advantaged.client.blocking import Client
from advantaged.client.extras import needs_extra

with needs_extra("torchrl"):
    import torch
    from tensordict import TensorDictBase
    from tensordict.nn import dispatch, set_skip_existing
    from torch import Tensor
    from torchrl.objectives.utils import hold_out_net
    from torchrl.objectives.value import GAE


class RemoteGAE(GAE):
    """TorchRL's `GAE`, with the recursion computed by the service."""

    def __init__(self, *, target: str | list[str], **kwargs: Any) -> None:
        """Take the arguments of TorchRL's `GAE`, and any setting of `Client` but `token`."""
        if kwargs.get("differentiable"):
            raise ValueError(
                "differentiable is True, but no gradient can pass through the service; "
                "leave it out, or use TorchRL's GAE"
            )
        if kwargs.get("token") is not None:
            raise ValueError(
                "token would be saved with the module; pass token_file or set ADVANTAGED_TOKEN"
            )
        names = kwargs.keys() & inspect.signature(Client).parameters.keys()
        settings = {name: kwargs.pop(name) for name in names}
        super().__init__(**kwargs)
        self.client = Client(target, **settings)

    @dispatch
    def forward(
        self,
        tensordict: TensorDictBase,
        *,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
        time_dim: int | None = None,
    ) -> TensorDictBase:
        """Write the advantages and the value targets into `tensordict`, and return it."""
        advantages, returns, valid = self._estimate(
            tensordict, params, target_params, time_dim, self.auto_reset_env
        )
        if self.average_gae:
            advantages = self._normalize_advantage(advantages, valid, self._group_ids(tensordict))
        tensordict.set(self.tensor_keys.advantage, advantages)
        tensordict.set(self.tensor_keys.value_target, returns)
        self._mask_invalid_output(tensordict, valid)
        return tensordict

    def value_estimate(
        self,
        tensordict: TensorDictBase,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
        time_dim: int | None = None,
        **_: Any,
    ) -> Tensor:
        """The value targets alone. As in TorchRL, `auto_reset_env` does not apply to them."""
        return self._estimate(tensordict, params, target_params, time_dim, False)[1]

    def _estimate(
        self,
        data: TensorDictBase,
        params: TensorDictBase | None,
        target_params: TensorDictBase | None,
        time_dim: int | None,
        auto_reset_env: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The raw advantages, the value targets, and the steps that count if not all do."""
        if not data.batch_dims:
            raise ValueError("the tensordict has no batch dimension; it needs one for time")
        self._validate_recurrent_inputs(data, time_dim)
        time_dim = self._get_time_dim(time_dim, data)
        values, next_values = self._values(data, params, target_params)
        evaluated = data.get("shifted_valid", None)
        valid = self._valid_mask(data, evaluated, values)

        keys = self.tensor_keys
        after = self._prepare_shifted_tensordict(data, evaluated, time_dim)["next"]
        rewards, done = after[keys.reward], after[keys.done]
        terminated = after.get(keys.terminated, done)
        if (terminated & ~done).any():
            raise ValueError(f"{keys.terminated!r} is set where {keys.done!r} is not; set both")
        values, next_values, rewards = self._zero_invalid_values(
            values, next_values, rewards, valid
        )
        if auto_reset_env:
            next_values = torch.where(after["truncated"], values, next_values)
            terminated = done & ~after["truncated"]
        gamma = self.gamma.to(rewards.device)
        if (hops := data.get(keys.steps_to_next_obs, None)) is not None:
            gamma = gamma ** hops.view_as(rewards)

        rollout = model.Rollout.from_next_values(
            rewards=rewards,
            values=values,
            next_values=next_values,
            terminated=terminated,
            # TorchRL stops credit at a step that is not valid, where a mask would carry it across.
            truncated=self._apply_valid_boundaries(done, valid, time_dim),
            loss_mask=valid,
            autoreset="same_step",
            time_axis=time_dim,
        )
        gamma, lam = (x.expand_as(rewards) if x.ndim else x for x in (gamma, self.lmbda))
        result = self.client.compute(rollout, model.GAE(gamma, lam))
        advantages, returns = map(values.new_tensor, (result.advantages, result.returns))
        return advantages, returns, valid

    def _values(
        self,
        data: TensorDictBase,
        params: TensorDictBase | None,
        target_params: TensorDictBase | None,
    ) -> tuple[Tensor, Tensor]:
        """V(s) and V(s′), from the value network if there is one."""
        key = self.tensor_keys.value
        if self.value_network is None:
            return data[key], data["next", key]
        if params is not None:
            params = params.detach()
            target_params = params.clone(False) if target_params is None else target_params
        held_out = hold_out_net(self.value_network) if target_params is None else nullcontext()
        skip = self.skip_existing
        skipping = nullcontext() if skip is None else set_skip_existing(skip)
        with torch.no_grad(), held_out, skipping:
            values, next_values, evaluated = self._call_value_nets(
                data,
                params,
                target_params,
                single_call=self.shifted,
                value_key=key,
                detach_next=True,
                vmap_randomness=self.vmap_randomness,
            )
        if evaluated is not None:
            data.set("shifted_valid", evaluated)
        return values, next_values
