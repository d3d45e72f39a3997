"""Connecting, sharing, failing over and giving up."""

import asyncio
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from advantaged import engine
from advantaged.client import GAE, AdvantagedError, AsyncClient, Client, UnavailableError
from tests.support.problems import plain_rollout
from tests.support.reference import assert_same
from tests.support.servers import Server, wait_until

ROLLOUT = plain_rollout(16, 4)
EXPECTED = engine.compute(ROLLOUT, GAE())


def test_importing_the_client_loads_no_server_code():
    code = "import sys, advantaged.client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = ("advantaged.server", "advantaged.engine", "advantaged.cli.", "prometheus", "click")
    assert "advantaged.client" in modules
    assert not [name for name in modules if name.startswith(heavy)]


def test_compute_rides_an_open_stream(server):
    before = server.metric("grpc_server_started_total")
    with Client(server.address) as client:
        for _ in range(50):
            client.compute(ROLLOUT, GAE())
    assert server.metric("grpc_server_started_total") - before < 5


def test_threads_share_a_client(client):
    rollouts = [plain_rollout(20 + i, 3, seed=i) for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda rollout: client.compute(rollout, GAE()), rollouts)
        for rollout, result in zip(rollouts, results, strict=True):
            assert_same(result, engine.compute(rollout, GAE()))


def test_hundreds_of_tasks_share_a_client_without_a_thread_each(server):
    async def run():
        async with AsyncClient(server.address) as client:
            results = await asyncio.gather(*(client.compute(ROLLOUT, GAE()) for _ in range(500)))
            assert threading.active_count() < 50
            return results

    for result in asyncio.run(run()):
        assert_same(result, EXPECTED)


def test_a_client_pickles_as_its_settings(client):
    client.compute(ROLLOUT, GAE())
    with pickle.loads(pickle.dumps(client)) as copy:
        assert_same(copy.compute(ROLLOUT, GAE()), EXPECTED)
    with pytest.raises(AdvantagedError, match="closed"):
        copy.compute(ROLLOUT, GAE())


def test_a_forked_child_is_told_to_use_spawn(client, server):
    client.compute(ROLLOUT, GAE())

    def child():
        for candidate in (client, Client(server.address)):
            with pytest.raises(AdvantagedError, match="spawn"):
                candidate.compute(ROLLOUT, GAE())

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(20)
    assert process.exitcode == 0


def test_forked_children_that_make_no_call_are_unharmed(server):
    code = """
import multiprocessing, sys, time
from advantaged.client import *
client = Client(sys.argv[1])
for _ in range(20):
    client.compute(Rollout(rewards=[1], last_values=0), MonteCarlo())
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[0.03])
    child.start()
    child.join()
    print(child.exitcode)
"""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GRPC_")}
    output = subprocess.check_output([sys.executable, "-c", code, server.address], env=environment)
    assert output.split() == [b"0"] * 20


def test_a_proxy_in_the_environment_does_not_capture_loopback(server, monkeypatch):
    with Server() as not_a_proxy:
        monkeypatch.setenv("http_proxy", not_a_proxy.metrics_url.removesuffix("/metrics"))
        monkeypatch.delenv("no_proxy", raising=False)
        with Client(f"localhost:{server.port}", timeout=5) as client:
            assert_same(client.compute(ROLLOUT, GAE()), EXPECTED)


def test_an_outage_raises_and_the_client_recovers_after_it():
    with Server() as server, Client(server.address, timeout=0.3) as client:
        client.compute(ROLLOUT, GAE())
        server.stop(signal.SIGKILL)
        with pytest.raises(UnavailableError, match=r"no answer for 0\.3 s"):
            client.compute(ROLLOUT, GAE())
        with pytest.raises(UnavailableError, match="rollout 0") as caught:
            list(client.pipeline([ROLLOUT], GAE()))
        assert pickle.loads(pickle.dumps(caught.value)).position == 0
        with pytest.raises(UnavailableError), client.stream(GAE(), batch_shape=(4,)) as stream:
            stream.push(ROLLOUT)
            stream.flush()

        with Client(server.address) as patient, ThreadPoolExecutor() as pool:
            waiting = pool.submit(patient.compute, ROLLOUT, GAE())
            server.start()
            assert_same(waiting.result(), EXPECTED)


def test_a_list_of_addresses_spreads_and_fails_over(server):
    with Server() as other:
        targets = [f"localhost:{other.port}", server.address]
        before = server.metric("advantaged_steps_total")
        clients = [Client(targets) for _ in range(30)]
        for client in clients:
            client.compute(ROLLOUT, GAE())
        assert 0 < other.metric("advantaged_steps_total") < 30 * 64
        assert server.metric("advantaged_steps_total") > before
        other.stop(signal.SIGKILL)
        for client in clients:
            assert_same(client.compute(ROLLOUT, GAE()), EXPECTED)


def test_cancelling_a_call_leaves_the_client_usable():
    async def run(server):
        async with AsyncClient(server.address) as client:
            await client.compute(ROLLOUT, GAE())
            server.process.send_signal(signal.SIGSTOP)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.compute(plain_rollout(16, 4, seed=9), GAE()), 0.1)
            server.process.send_signal(signal.SIGCONT)
            return await asyncio.gather(*(client.compute(ROLLOUT, GAE()) for _ in range(10)))

    with Server() as server:
        for result in asyncio.run(run(server)):
            assert_same(result, EXPECTED)


def test_ctrl_c_interrupts_a_wait():
    code = """
import sys
from advantaged.client import *
client, rollout = Client(sys.argv[1], timeout=None), Rollout(rewards=[1], last_values=0)
while True:
    client.compute(rollout, MonteCarlo())
"""
    with Server() as server:
        actor = subprocess.Popen(
            [sys.executable, "-c", code, server.address],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        try:
            wait_until(lambda: server.metric("advantaged_steps_total"))
            server.process.send_signal(signal.SIGSTOP)
            actor.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in actor.communicate(timeout=20)[1]
        finally:
            actor.kill()


@pytest.mark.parametrize("target", ["", 50051, "http://a:1", [], ["a:1", "b"], ["a:1", "unix:/b"]])
def test_a_bad_target_is_refused_at_once(target):
    with pytest.raises(ValueError, match="host:"):
        Client(target)
