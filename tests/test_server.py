"""Starting, watching and stopping the server."""

import json
import os
import re
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version

import grpc
import psutil
import pytest
from google.rpc import status_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from advantaged.client import GAE, Client, NonFiniteError
from advantaged.v1 import advantage_pb2 as pb
from tests.support import raw
from tests.support.problems import plain_rollout
from tests.support.servers import MIB, Server, http_get, run_cli, wait_until
from tests.support.streams import Stream, open_stream

ROLLOUT = plain_rollout(16, 4)
WITH_NAN = replace(ROLLOUT, rewards=ROLLOUT.rewards * float("nan"))
SERVICE = "advantaged.v1.AdvantageService"


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


def test_info_reflection_and_health(server, stub):
    info = stub.GetInfo(pb.GetInfoRequest())
    assert (info.version, info.max_message_bytes) == (version("advantaged"), 4 * MIB)
    with server.channel() as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in database.get_services()
        assert database.FindFileContainingSymbol(SERVICE).package == "advantaged.v1"
        status = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=SERVICE)
        )
    assert status.status == status.SERVING
    assert http_get(server.metrics_url.replace("metrics", "healthz")) == "SERVING\n"


def test_metrics_count_messages_steps_and_refusals():
    with Server() as server:
        with Client(server.address) as client:
            for _ in range(3):
                client.compute(ROLLOUT, GAE())
            with pytest.raises(NonFiniteError):
                client.compute(WITH_NAN, GAE())
            assert server.metric("advantaged_active_streams") >= 1
        with pytest.raises(grpc.RpcError):
            server.stub().Compute(pb.ComputeRequest())
        wait_until(lambda: server.metric("advantaged_active_streams") == 0)
        for stage in ("request", "queue", "compute"):
            name = f"advantaged_{stage}_duration_seconds"
            assert server.metric(f"{name}_count", method="ComputeStream") == 4
            assert server.metric(f"{name}_bucket", le="5e-05") <= 5
        assert server.metric("advantaged_steps_total") == 3 * 64
        assert server.metric("advantaged_errors_total", reason="non_finite") == 1
        assert server.metric("advantaged_errors_total", reason="invalid") == 1
        assert server.metric("grpc_server_handled_total", grpc_code="InvalidArgument") == 1
        assert server.metric("advantaged_buffered_bytes") == 0
        assert server.metric("advantaged_build_info", version=version("advantaged")) == 1


def test_an_oversized_message_is_not_counted_as_ok():
    with Server("--max-message-bytes=16KiB") as server:
        for _ in range(20):
            stream = open_stream(server.channel())
            stream.send(bytes(20_000))
            assert stream.end().code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert open_stream(server.channel()).close().code() == grpc.StatusCode.OK
        wait_until(lambda: server.metric("grpc_server_handled_total") == 21)
        assert server.metric("grpc_server_handled_total", grpc_code="OK") == 1


def test_compute_gives_the_streams_error_as_status_details(server, stub):
    with pytest.raises(grpc.RpcError) as caught:
        stub.Compute(raw.request(WITH_NAN, GAE()))
    trailers = dict(caught.value.trailing_metadata())
    status, error = status_pb2.Status.FromString(trailers["grpc-status-details-bin"]), pb.Error()
    assert (status.code, status.message) == (caught.value.code().value[0], caught.value.details())
    assert status.details[0].Unpack(error)
    assert (error.reason, error.field, error.index) == (pb.REASON_NON_FINITE, "rewards", [0, 0])
    stream = Stream(server.channel())
    stream.send(raw.request(WITH_NAN, GAE()).SerializeToString())
    assert stream.receive().error == error
    stream.close()


def test_heartbeats_come_only_when_asked_for(server):
    plain = Stream(server.channel())
    asking = Stream(server.channel(), headers=[("advantaged-heartbeat", "1")])
    assert next(asking.call) == b""
    assert asking.is_served()
    assert plain.is_served()
    assert asking.close().code() == plain.close().code() == grpc.StatusCode.OK


def test_json_logs_name_the_peer_and_cannot_be_flooded():
    with Server(env={"ADVANTAGED_LOG_FORMAT": "json"}) as server, Client(server.address) as client:
        for _ in range(200):
            with pytest.raises(NonFiniteError):
                client.compute(WITH_NAN, GAE())
        records = [json.loads(line) for line in server.log().splitlines()]
    assert records[1]["peer"].startswith("ipv4:127.0.0.1:")
    assert "rewards[0, 0] is nan" in records[1]["message"]
    assert len(records) < 30


def test_busy_is_retried_and_too_large_is_not():
    with Server("--max-streams=1", "--max-message-bytes=20000") as server:
        with pytest.raises(grpc.RpcError) as caught:
            server.stub().Compute(raw.request(plain_rollout(100, 100), GAE()))
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        wait_until(lambda: server.metric("advantaged_active_streams") == 0)

        occupant = open_stream(server.channel())
        with pytest.raises(grpc.RpcError, match="busy") as caught:
            server.stub().Compute(raw.request(ROLLOUT, GAE()))
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert run_cli("health", server.address).returncode == 0
        with Client(server.address) as client, ThreadPoolExecutor() as pool:
            waiting = pool.submit(client.compute, ROLLOUT, GAE())
            wait_until(lambda: server.metric("advantaged_errors_total", reason="busy") > 2)
            occupant.cancel()
            assert waiting.result().moments.count == 64


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_says_not_serving_sends_streams_away_and_exits_0(workers):
    with Server(f"--workers={workers}") as server, server.channel() as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        call = open_stream(server.channel())
        server.process.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        watch.cancel()
        with pytest.raises(grpc.RpcError, match="shutting down") as caught:
            call.receive()
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log()


def test_workers_share_metrics_are_replaced_and_leave_no_orphans():
    with Server("--workers=2") as server:
        clients = [Client(server.address) for _ in range(20)]
        for client in clients:
            client.compute(ROLLOUT, GAE())
        assert server.metric("advantaged_steps_total") == 20 * 64
        assert server.metric("process_resident_memory_bytes") > sum(
            w.memory_info().rss for w in workers_of(server)
        )
        cpu_seconds = server.metric("process_cpu_seconds_total")
        workers_of(server)[0].kill()
        for client in clients:
            client.compute(ROLLOUT, GAE())
        wait_until(lambda: "replacing it" in server.log() and len(workers_of(server)) == 2)
        assert server.metric("process_cpu_seconds_total") >= cpu_seconds
        wait_until(lambda: server.metric("advantaged_workers") == 2)
        assert server.metric("advantaged_steps_total") == 40 * 64

        left = workers_of(server)
        server.stop(signal.SIGKILL)
        wait_until(lambda: not any(w.is_running() and w.status() != "zombie" for w in left))


def test_a_frozen_worker_is_replaced():
    with Server("--workers=2") as server:
        frozen = workers_of(server)[0]
        frozen.suspend()
        wait_until(lambda: not frozen.is_running(), 30)
        assert "no heartbeat" in server.log()
        wait_until(lambda: len(workers_of(server)) == server.metric("advantaged_workers") == 2)
        for _ in range(10):
            assert server.stub().GetInfo(pb.GetInfoRequest(), timeout=10).version


def test_running_out_of_descriptors_passes(tmp_path):
    (tmp_path / "tokens").write_text("secret")
    with Server("--token-file", tmp_path / "tokens") as server:
        process = psutil.Process(server.process.pid)
        limits = process.rlimit(resource.RLIMIT_NOFILE)
        process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        wait_until(lambda: "Too many open files" in server.log())
        process.rlimit(resource.RLIMIT_NOFILE, limits)
        mended_at = time.time()
        wait_until(lambda: server.metric("advantaged_heartbeat_timestamp_seconds") > mended_at)
        with Client(server.address, token="secret") as client:
            assert client.compute(ROLLOUT, GAE()).moments.count == 64


def altered(directory, code):
    """An environment in which `code` runs before the program does."""
    (directory / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(directory), *sys.path])}


def test_housekeeping_outlives_any_exception(tmp_path):
    fault = "from advantaged.server.admission import Admission\nAdmission.review = lambda _: 1 / 0"
    with Server(env=altered(tmp_path, fault)) as server:
        wait_until(lambda: server.log().count("ZeroDivisionError") > 2)
        assert http_get(server.metrics_url.replace("metrics", "healthz")) == "SERVING\n"


def posing_as(platform):
    """The libraries load first, as they would look for more of that system than its name."""
    return f"""
import asyncio, sys, urllib.request, click, grpc, joblib, numpy, prometheus_client
sys.platform = {platform!r}
if sys.platform == "win32":
    sys.modules["uvloop"] = sys.modules["resource"] = None
    del asyncio.SelectorEventLoop.add_signal_handler
"""


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_other_systems_run_one_worker_and_refuse_more(platform, tmp_path):
    env = altered(tmp_path, posing_as(platform))
    with Server("--workers=auto", env=env) as server, Client(server.address) as client:
        assert client.compute(ROLLOUT, GAE()).moments.count == 64
        assert server.stop() == 0
    run = run_cli("serve", "--port=0", "--metrics-port=0", "--workers=2", env=env)
    assert "only Linux" in run.stderr


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("folder", ["", "missing"])
def test_an_inherited_metrics_directory_is_left_alone(workers, folder, tmp_path):
    env = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path / folder)}
    with Server(f"--workers={workers}", env=env) as server, Client(server.address) as client:
        client.compute(ROLLOUT, GAE())
        assert server.metric("advantaged_steps_total") == 64
        assert server.stop() == 0
    assert not list(tmp_path.iterdir())


def test_a_unix_socket_serves_and_is_not_taken_over(tmp_path):
    path = tmp_path / "a.sock"
    with Server("--unix-socket", path) as server, Client(server.address) as client:
        second = run_cli("serve", "--unix-socket", path, "--metrics-port=0")
        assert "already in use" in second.stderr
        assert client.compute(ROLLOUT, GAE()).moments.count == 64
        server.stop(signal.SIGKILL)
        server.start()
        assert client.compute(ROLLOUT, GAE()).moments.count == 64


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (["--port={port}", "--metrics-port=0"], {}, "cannot listen on .* already in use"),
        (["--port={port}", "--metrics-port=0", "--workers=2"], {}, "already in use"),
        (["--port=0", "--metrics-port={port}"], {}, "cannot serve metrics .* already in use"),
        ([], {"ADVANTAGED_PORT": "tcp://127.0.0.1:1"}, "enableServiceLinks"),
        ([], {"ADVANTAGED_WORKERS": "many"}, "ADVANTAGED_WORKERS"),
        (["--max-message-bytes=32MB"], {}, "such as 33554432 or 32MiB"),
        (["--grace-seconds=nan"], {}, "grace-seconds"),
    ],
)
def test_a_bad_start_is_one_plain_error(server, flags, env, message):
    run = run_cli("serve", *(flag.format(port=server.port) for flag in flags), env=env)
    assert run.returncode
    assert re.search(message, run.stderr)
    assert "Traceback" not in run.stderr
