"""An actor of release 0.1.0, run in that release's tree: `python old_actor.py ADDRESS...`.

It checks that release's random problems against that release's reference until its input closes.
"""

import select
import sys

import numpy as np

from advantaged import client as package
from advantaged.client import Client, Result
from tests.support.problems import KINDS, random_estimator, random_rollout, rows
from tests.support.reference import assert_same, reference

assert not hasattr(package, "Retrace"), "this is not release 0.1.0"


def streamed(client, rollout, estimator):
    with client.stream(estimator, batch_shape=(4,)) as stream:
        results = [r for t in (0, 5, 10) for r in stream.push(rows(rollout, t, t + 5))]
        return Result.concat(results + stream.flush())


def check(client, rng, kind):
    estimator = random_estimator(rng, kind, (1, 4))
    rollout = random_rollout(rng, estimator, 15, (4,), 0, rng.choice(["same_step", "next_step"]))
    results = [client.compute(rollout, estimator), *client.pipeline([rollout] * 3, estimator)]
    if estimator.streams:
        results += client.compute_episodes([rollout] * 2, estimator)
        results.append(streamed(client, rollout, estimator))
    expected = reference(rollout, estimator)
    for result in results:
        assert_same(result, expected)


with Client(sys.argv[1:]) as client:
    rng = np.random.default_rng(0)
    while not select.select([sys.stdin], [], [], 0)[0]:
        for kind in KINDS:
            check(client, rng, kind)
        print(flush=True)
