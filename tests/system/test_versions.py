"""Release 0.1.0 beside this code: every answer is right or a clear refusal."""

import itertools
import os
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from advantaged.client import (
    GAE,
    GDPO,
    GRPO,
    RLOO,
    TD,
    UPGO,
    Client,
    InvalidRolloutError,
    MonteCarlo,
    NStep,
    Result,
    Retrace,
    ServerTooOldError,
    TotalReward,
    VTrace,
)
from advantaged.v1 import advantage_pb2 as pb
from tests.conftest import Awaited
from tests.support import raw
from tests.support.definitions.groups import GROUPED
from tests.support.definitions.rollouts import batch_shape
from tests.support.problems import STREAMING, plain_rollout, problems, rows
from tests.support.reference import assert_same, reference
from tests.support.responses import as_rollout, response_problems
from tests.support.servers import Server, wait_until
from tests.support.snippets import ROOT

RELEASE = "632d7fc"

PLAIN = replace(plain_rollout(30, 4, ends=0.1), groups=np.array([0, 1, 0, 1]))
PLAIN.log_ratios = PLAIN.values / 4
MASKED = replace(PLAIN, mask=PLAIN.values > -1, rewards=PLAIN.rewards * (PLAIN.values > -1))
NEXT_VALUES = replace(PLAIN, last_values=None, next_values=PLAIN.rewards)
SPARSE = replace(plain_rollout(300, 64), rewards=np.eye(300, 64, dtype=np.float32))
TOKENS = {
    "mask": MASKED.mask.T,
    "scores": PLAIN.last_values,
    "values": PLAIN.values.T,
    "groups": ["a", "b", "a", "b"],
}
NOTHING_NEW = [
    *((MASKED, e) for e in (GAE(), TD(), NStep(n=3), MonteCarlo(), VTrace(), TotalReward())),
    *itertools.product((PLAIN, MASKED, TOKENS), (GRPO(), GRPO(False, 2), RLOO())),
    (SPARSE, GAE()),
    (TOKENS, GAE(1, np.full((4, 1), 0.9))),
    (TOKENS | {"token_rewards": MASKED.rewards.T}, GAE()),
    (TOKENS | {"values": None}, MonteCarlo()),
]
NEW = [
    (NEXT_VALUES, GAE()),
    (NEXT_VALUES, Retrace()),
    (PLAIN, UPGO()),
    (replace(PLAIN, loss_mask=MASKED.mask), GAE()),
    (replace(PLAIN, mask=MASKED.mask, masked_rewards="carry"), GAE()),
    *((PLAIN, GRPO(scale)) for scale in ("batch", "mean", "others")),
    *((PLAIN, e) for e in (GRPO(baseline="length"), GRPO(eps=0.1), RLOO(drop_ties=True), GDPO())),
    (TOKENS | {"trajectories": [0, 1, 0, 2]} | {"scores": [0.0, 1, 2, 3]}, GRPO()),
]


@pytest.fixture(scope="module")
def old_tree(tmp_path_factory):
    tree = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
    return tree


@pytest.fixture(scope="module")
def old_env(old_tree):
    folders = [str(old_tree / name) for name in ("proto", "client", "server", ".")]
    return {"PYTHONPATH": os.pathsep.join(folders)}


@pytest.fixture(scope="module")
def old(old_env):
    with Server(env=old_env) as running:
        assert not running.stub().GetInfo(pb.GetInfoRequest()).max_request_bytes
        yield running


@pytest.fixture(scope="module")
def to_old(old):
    with Client(old.address) as client:
        yield client


def streamed(client, rollout, estimator):
    length = rollout.rewards.shape[rollout.time_axis]
    with client.stream(estimator, batch_shape=batch_shape(rollout)) as stream:
        chunks = [rows(rollout, t, t + 7) for t in range(0, length + 1, 7)]
        return Result.concat([r for chunk in chunks for r in stream.push(chunk)] + stream.flush())


def calls(client, batch, estimator):
    """Each way to get the batch's result."""
    rollout = as_rollout(batch)
    yield lambda: client.compute(rollout, estimator)
    yield lambda: list(client.pipeline([rollout] * 5, estimator))[-1]
    if isinstance(estimator, STREAMING) and rollout is batch:
        yield lambda: client.compute_episodes([rollout] * 2, estimator)[1]
        yield lambda: streamed(client, rollout, estimator)


@contextmanager
def old_actor(old_tree, old_env, *addresses):
    """Gives a function that waits for so many more rounds of right answers."""
    # The script is copied, so that its own folder does not put this tree's modules first.
    script = old_tree / "old_actor.py"
    script.write_text(Path(__file__).with_name(script.name).read_text())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, script, *addresses]
    with subprocess.Popen(command, env=os.environ | old_env, bufsize=0, **pipes) as process:

        def rounds(count):
            os.set_blocking(process.stdout.fileno(), False)
            process.stdout.read()
            os.set_blocking(process.stdout.fileno(), True)
            assert all(process.stdout.readline() for _ in range(count))

        yield rounds
        process.communicate(timeout=60)
    assert process.returncode == 0


def test_the_old_client_gets_right_answers_from_this_server(old_tree, old_env, server):
    with old_actor(old_tree, old_env, server.address) as rounds:
        rounds(30)


@pytest.mark.parametrize(("batch", "estimator"), NOTHING_NEW)
def test_what_uses_nothing_new_works_on_the_old_server(old, to_old, batch, estimator):
    expected = reference(batch, estimator)
    for call in calls(to_old, batch, estimator):
        assert_same(call(), expected)
    assert_same(Awaited(old.address).compute(as_rollout(batch), estimator), expected)


def test_a_waiting_reward_is_refused_though_the_old_server_would_drop_it(to_old):
    rollout = replace(MASKED, rewards=PLAIN.rewards)
    for call in calls(to_old, rollout, GAE()):
        with pytest.raises((InvalidRolloutError, ServerTooOldError), match="masked_rewards"):
            call()
    rollout.masked_rewards = "drop"
    for call in calls(to_old, rollout, GAE()):
        assert_same(call(), reference(rollout, GAE()))


def test_the_rules_for_groups_hold_though_the_old_server_lacks_them(to_old):
    tied = {"scores": np.float32([0.3, np.nextafter(np.float32(0.3), 1)]), "groups": [0, 0]}
    empty_row = {"mask": [[1], [1], [0]], "scores": [1.0, 2, 9], "groups": [0, 0, 0]}
    for batch in (tied, empty_row):
        assert_same(to_old.compute(as_rollout(batch), GRPO()), reference(batch, GRPO()))
    with pytest.raises(InvalidRolloutError, match=r"^groups"):
        to_old.compute(as_rollout(tied | {"groups": [0, 1]}), GRPO())


def test_the_old_server_streams_plain_responses(to_old):
    with to_old.stream(GAE(), batch_shape=(4,)) as stream:
        results = stream.push(as_rollout(TOKENS)) + stream.flush()
    assert_same(Result.concat(results), reference(TOKENS, GAE()))


@pytest.mark.parametrize(("batch", "estimator"), NEW)
def test_what_is_new_says_that_the_server_is_too_old(old, to_old, batch, estimator):
    first_call = lambda: Awaited(old.address).compute(as_rollout(batch), estimator)  # noqa: E731
    for call in (first_call, *calls(to_old, batch, estimator)):
        with pytest.raises(ServerTooOldError):
            call()
    assert_same(to_old.compute(PLAIN, GAE()), reference(PLAIN, GAE()))


@settings(max_examples=600)
@given(problems(constant_in_time=True) | response_problems(), st.booleans())
def test_the_old_server_answers_this_client_rightly_or_not_at_all(to_old, problem, plainer):
    batch, estimator = problem
    if plainer and isinstance(estimator, GROUPED):
        estimator = GRPO(group_size="any")
    if plainer and not isinstance(batch, dict):
        batch.loss_mask = None
    expected = reference(batch, estimator)
    for call in calls(to_old, batch, estimator):
        with suppress(ServerTooOldError):
            assert_same(call(), expected)


@pytest.mark.parametrize(("batch", "estimator"), [*NEW, (replace(PLAIN, time_axis=-2), GAE())])
def test_the_old_server_refuses_a_raw_request_with_a_new_field(old, batch, estimator):
    with pytest.raises(grpc.RpcError) as caught:
        old.stub().Compute(raw.request(batch, estimator))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_old_server_refuses_a_raw_chunk_with_a_new_field(old):
    start = pb.ContinueRolloutRequest(start={"estimator": {"td": {}}, "batch_shape": [4]})
    chunk = raw.chunk_request(replace(PLAIN, loss_mask=MASKED.mask))
    with pytest.raises(grpc.RpcError) as caught:
        list(old.stub().ContinueRollout(iter([start, chunk, pb.ContinueRolloutRequest(flush={})])))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_this_server_refuses_a_new_field_where_the_old_one_would_ignore_it(stub):
    for batch, estimator in ((replace(PLAIN, loss_mask=MASKED.mask), GAE()), (PLAIN, GRPO(eps=1))):
        request = raw.request(batch, estimator)
        request.rollout.CopyFrom(request.strict_rollout)
        request.ClearField("strict_rollout")
        with pytest.raises(grpc.RpcError, match="strict_rollout"):
            stub.Compute(request)


@pytest.mark.parametrize("order", [1, -1])
def test_the_client_moves_to_a_newer_replica(old, server, order):
    for batch, estimator in NEW:
        with Client([old.address, server.address][::order]) as client:
            for call in calls(client, batch, estimator):
                assert_same(call(), reference(batch, estimator))


def test_a_rolling_upgrade_under_load(old_tree, old_env):
    outcomes, stop = Counter(), threading.Event()

    def act(name, cases, client):
        expected = [reference(*case) for case in cases]
        for case, wanted in itertools.cycle(zip(cases, expected, strict=True)):
            for call in calls(client, *case):
                if stop.is_set():
                    return
                try:
                    assert_same(call(), wanted)
                    outcomes[name, "right"] += 1
                except ServerTooOldError:
                    outcomes[name, "too old"] += 1

    def progress(outcome_of_new):
        keys = ("nothing new", "right"), ("new", outcome_of_new)
        before = outcomes.copy()
        rounds(2)
        wait_until(
            lambda: (
                any(actor.done() and actor.result() for actor in actors)
                or all(outcomes[key] > before[key] + 30 for key in keys)
            ),
            90,
        )

    with (
        ExitStack() as upgraded,
        Server(env=old_env) as a,
        Server(env=old_env) as b,
        old_actor(old_tree, old_env, a.address, b.address) as rounds,
        Client([a.address, b.address]) as client,
        ThreadPoolExecutor() as pool,
    ):
        actors = [pool.submit(act, "nothing new", NOTHING_NEW, client)]
        actors.append(pool.submit(act, "new", NEW, client))
        try:
            progress("too old")
            for replica in (a, b):
                assert replica.stop() == 0
                assert "Traceback" not in replica.log()
                upgraded.enter_context(Server(f"--port={replica.port}"))
                progress("right")
            refused = outcomes["new", "too old"]
            progress("right")
        finally:
            stop.set()
        for actor in actors:
            actor.result()
    print(f"\n{dict(outcomes)}")
    assert outcomes["new", "too old"] == refused
    assert not outcomes["nothing new", "too old"]
