"""The docs' `remote_gae`, under each of JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax

from advantaged.client import GAE, Rollout
from tests.support.snippets import ROOT, blocks


@pytest.fixture
def remote_gae(client):
    [block] = [b for b in blocks(ROOT / "docs/migration.md") if "def remote_gae" in b]
    definitions, _ = block.split("\nadvantages, returns =")
    namespace = {"client": client, "jnp": jnp, "GAE": GAE, "Rollout": Rollout}
    exec(definitions, namespace)
    return namespace["remote_gae"]


def local_gae(rewards, values, last_values, terminated):
    every_value = jax.lax.stop_gradient(jnp.append(values, last_values).astype(jnp.float32))
    discounts = 0.99 * ~terminated
    advantages = rlax.truncated_generalized_advantage_estimation(
        rewards, discounts, 0.95, every_value
    )
    return advantages, advantages + every_value[:-1]


def value_gradient(gae):
    def loss(values, rewards, *rest):
        return jnp.square(values - jax.vmap(gae)(rewards, values, *rest)[1]).sum()

    return lambda rewards, values, *rest: jax.grad(loss)(values.astype(float), rewards, *rest)


TRANSFORMATIONS = {
    "vmap": jax.vmap,
    "scan": lambda gae: lambda *rows: jax.lax.scan(lambda _, row: (0, gae(*row)), 0, rows)[1],
    "grad": value_gradient,
}


def arrays(dtype=jnp.float32):
    rng = np.random.default_rng(0)
    rewards, values = rng.standard_normal((2, 3, 20), np.float32)
    return rewards, jnp.asarray(values, dtype), values[:, 0], rng.random((3, 20)) < 0.1


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_it_equals_rlax_under_jit(remote_gae, name, dtype):
    ours, theirs = (jax.jit(TRANSFORMATIONS[name](gae)) for gae in (remote_gae, local_gae))
    np.testing.assert_allclose(ours(*arrays(dtype)), theirs(*arrays(dtype)), atol=1e-5)


def test_a_refusal_keeps_its_message(remote_gae):
    rewards, *rest = arrays()
    rewards[1, 4] = np.nan
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"rewards\[1, 4\] is nan"):
        jax.block_until_ready(jax.jit(jax.vmap(remote_gae))(rewards, *rest))
