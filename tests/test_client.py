"""Connecting, sharing, failing over and giving up."""

import asyncio
import os
import pickle
import select
import signal
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from urllib.parse import unquote

import pytest

from advantaged import engine
from advantaged.client import GAE, AdvantagedError, AsyncClient, Client, UnavailableError
from tests.support.certificates import make_certificates
from tests.support.problems import plain_rollout
from tests.support.reference import assert_same
from tests.support.servers import Server, wait_until

ROLLOUT = plain_rollout(16, 4)
EXPECTED = engine.compute(ROLLOUT, GAE())


def test_compute_rides_an_open_stream(server):
    before = server.metric("grpc_server_started_total")
    with Client(server.address) as client:
        for _ in range(50):
            client.compute(ROLLOUT, GAE())
    assert server.metric("grpc_server_started_total") - before < 5


def test_a_proxy_in_the_environment_does_not_capture_loopback(server, monkeypatch):
    with Server() as not_a_proxy:
        monkeypatch.setenv("http_proxy", not_a_proxy.metrics_url.removesuffix("/metrics"))
        monkeypatch.delenv("no_proxy", raising=False)
        with Client(f"localhost:{server.port}", timeout=5) as client:
            assert_same(client.compute(ROLLOUT, GAE()), EXPECTED)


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


@pytest.mark.parametrize("target", ["", 50051, "http://a:1", [], ["a:1", "b"], ["a:1", "unix:/b"]])
def test_a_bad_target_is_refused_at_once(target):
    with pytest.raises(ValueError, match="host:"):
        Client(target)


def test_a_client_pickles_as_its_settings(tmp_path):
    pems, token_file = make_certificates(tmp_path), tmp_path / "token"
    token_file.write_text("s3cret")
    flags = "--tls-cert", pems.server, "--tls-key", pems.server_key, "--tls-client-ca", pems.ca
    settings = {"tls_ca": pems.ca, "tls_cert": pems.client, "tls_key": pems.client_key}
    with Server(*flags, "--token-file", token_file) as server:
        client = Client(server.address, timeout=2, token_file=token_file, run="kept", **settings)
        client.compute(ROLLOUT, GAE())
        with pickle.loads(pickle.dumps(client)) as copy:
            assert_same(copy.compute(ROLLOUT, GAE()), EXPECTED)
            server.stop(signal.SIGKILL)
            with pytest.raises(UnavailableError, match="for 2 s"):
                copy.compute(ROLLOUT, GAE())
    assert copy._settings == client._settings
    with pytest.raises(AdvantagedError, match="closed"):
        copy.compute(ROLLOUT, GAE())


def test_an_outage_raises_and_the_same_client_recovers_after_it():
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

        def once_more():
            with suppress(UnavailableError):
                return client.compute(ROLLOUT, GAE())

        with Client(server.address) as patient, ThreadPoolExecutor() as pool:
            waiting = pool.submit(patient.compute, ROLLOUT, GAE())
            server.start()
            assert_same(waiting.result(), EXPECTED)
        assert_same(wait_until(once_more), EXPECTED)


def test_cancelled_calls_leave_no_stream_and_their_answers_go_to_nobody():
    async def cancel_one(client, seed):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.compute(plain_rollout(16, 4, seed), GAE()), 0.002)

    async def run(server):
        async with AsyncClient(server.address) as client:
            await client.compute(ROLLOUT, GAE())
            server.process.send_signal(signal.SIGSTOP)
            for seed in range(1, 100):
                await cancel_one(client, seed)
            server.process.send_signal(signal.SIGCONT)
            return await asyncio.gather(*(client.compute(ROLLOUT, GAE()) for _ in range(10)))

    with Server() as server:
        for result in asyncio.run(run(server)):
            assert_same(result, EXPECTED)
        assert server.metric("grpc_server_started_total") <= 2
        wait_until(lambda: server.metric("advantaged_active_streams") == 0)


def test_closing_fails_a_call_that_is_waiting():
    with Server() as server, ThreadPoolExecutor() as pool:
        client = Client(server.address, timeout=None)
        client.compute(ROLLOUT, GAE())
        server.process.send_signal(signal.SIGSTOP)
        waiting = pool.submit(client.compute, ROLLOUT, GAE())
        assert not wait([waiting], 0.2).done
        client.close()
        assert "closed" in str(waiting.exception(20))


class Tunnel(socketserver.StreamRequestHandler):
    """An HTTP proxy that leads every CONNECT to the test's server, and notes what was asked for."""

    rbufsize = 0

    def handle(self):
        self.server.asked.append(self.rfile.readline().split()[1].decode())
        while self.rfile.readline().strip():
            pass
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        with (
            socket.create_connection(("127.0.0.1", self.server.leads_to)) as far,
            suppress(OSError),
        ):
            other = {self.connection: far, far: self.connection}
            while data := (source := select.select([*other], [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)


def test_each_target_of_a_list_follows_http_proxy_and_no_proxy(server, monkeypatch):
    # 0.0.0.0 leads to this machine, but is not one of the loopback names that skip a proxy.
    with Server() as other, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        targets = [f"0.0.0.0:{server.port}", f"0.0.0.0:{other.port}"]
        proxy.asked, proxy.leads_to, proxy.daemon_threads = [], server.port, True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_address[1]}")
        for no_proxy, proxied in (("0.0.0.0", False), ("elsewhere", True)):
            monkeypatch.setenv("no_proxy", no_proxy)
            with Client(targets, timeout=5) as client:
                assert_same(client.compute(ROLLOUT, GAE()), EXPECTED)
            assert bool(proxy.asked) == proxied
            assert set(proxy.asked) <= set(targets)
        proxy.shutdown()


def test_the_default_names_are_those_of_the_calling_process(monkeypatch):
    pickled = pickle.dumps(Client("localhost:1"))
    monkeypatch.setenv("ADVANTAGED_RUN", "é\n" + "x" * 500)
    monkeypatch.setattr(os, "getpid", lambda: 77)
    headers = dict(pickle.loads(pickled)._settings.name_headers())
    assert unquote(headers["advantaged-run"]) == "é\n" + "x" * 126
    assert unquote(headers["advantaged-actor"]) == f"{socket.gethostname()}:77"


def test_a_stream_that_is_slow_to_open_is_still_used(monkeypatch):
    monkeypatch.setattr("advantaged.client.calls.Calls.lifetime_seconds", 0.1)
    with Server() as server, Client(server.address, timeout=5) as client:
        server.process.send_signal(signal.SIGSTOP)
        future = client.submit(ROLLOUT, GAE())
        assert not wait([future], 1.2).done
        server.process.send_signal(signal.SIGCONT)
        assert_same(future.result(), EXPECTED)
        assert server.metric("grpc_server_started_total") == 1
