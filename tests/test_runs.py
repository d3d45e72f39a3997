"""Named runs on real servers, as `top` and the log show them."""

import json
import signal
import subprocess
from dataclasses import replace
from urllib.parse import urlsplit

import grpc
import numpy as np
import pytest

from advantaged.client import GAE, Client, VTrace
from tests.support import raw
from tests.support.servers import ADVANTAGED, Server, http_get, run_cli, wait_until
from tests.support.training import Run, top, workers_of


def test_top_agrees_with_the_results_over_workers_and_replicas():
    ppo, llm = Run(0), Run(1)
    with Server("--workers=2") as first, Server("--workers=2") as second:
        for number, replica in enumerate([first, second] * 6):
            with Client(replica.address, run="ppo", actor=f"actor-{number}") as client:
                ppo.send_steps(client, 20)
                if number in (2, 5):
                    ppo.send_nan(client, f"actor-{number}", 1000 if number == 2 else 1)
            with Client(replica.address, run="llm é") as client:
                llm.send_responses(client, 3)
        expected = {"ppo": ppo.expected(), "llm é": llm.expected()}
        assert top(first, second, first) == expected

        for worker in workers_of(first):
            worker.kill()
        wait_until(lambda: first.log().count("replacing it") == 2)
        with Client(first.address, run="ppo") as client:
            ppo.send_steps(client, 20)
        assert top(first, second) == expected | {"ppo": ppo.expected()}


def test_pieces_of_a_batch_count_as_the_batch():
    run = Run(0, offset=1e8)
    with Server("--max-message-bytes=64KiB") as small, Client(small.address, run="r") as client:
        run.send_steps(client, 1, length=500, width=1000)
        assert top(small) == {"r": run.expected()}


def test_chunks_count_once_each(server):
    run = Run(0)
    chunks = [replace(run.rollout(), last_values=None) for _ in range(10)]
    with (
        Client(server.address, run="chunks") as client,
        client.stream(VTrace(), batch_shape=4) as stream,
    ):
        results = [result for chunk in chunks for result in stream.push(chunk)]
        results += stream.flush(np.zeros(4))
    for chunk, result in zip(chunks, results, strict=True):
        run.keep(chunk, result)
    assert top(server)["chunks"] == run.expected()


def test_a_rare_offender_is_logged_beside_a_noisy_one_and_only_runs_reach_the_metrics():
    run = Run(0)
    with Server("--log-format=json") as server:
        for actor, count in (("noisy", 300), ("rare", 1)):
            with Client(server.address, actor=actor) as client:
                run.send_steps(client, 1)
                run.send_nan(client, actor, count)
        assert top(server) == {}
        assert "noisy" not in http_get(server.metrics_url)
        with Client(server.address, run="named", actor="noisy") as client:
            run.send_nan(client, "noisy", 1)
        records = [json.loads(line) for line in server.log().splitlines()[1:]]
    assert len(records) < 30
    callers = [(record.get("run"), record["actor"]) for record in records]
    assert callers[-2:] == [(None, "rare"), ("named", "noisy")]


@pytest.mark.parametrize("name", ["%", "%ff%00%0A", '"\\{}%s', "%ED%A0%80", "x" * 3000, " "])
def test_no_name_makes_a_call_fail(server, stub, name):
    rollout, names = Run(0).rollout(), [("advantaged-run", name), ("advantaged-actor", name)]
    before = server.metric("advantaged_errors_total", reason="non_finite")
    assert stub.Compute(raw.request(rollout, GAE()), metadata=names).result.moments.count == 128
    bad = replace(rollout, rewards=rollout.rewards * np.nan)
    with pytest.raises(grpc.RpcError, match="is nan"):
        stub.Compute(raw.request(bad, GAE()), metadata=names)
    assert server.metric("advantaged_errors_total", reason="non_finite") == before + 1
    assert all(line.isprintable() for line in server.log().split("\n"))


def test_top_names_the_replicas_that_do_not_answer(server):
    with Server() as gone:
        closed = urlsplit(gone.metrics_url).netloc
    with Client(server.address, run="kept") as client:
        Run(0).send_steps(client, 1)
    done = run_cli("top", "--json", server.metrics_url, closed, server.address)
    assert (done.returncode, json.loads(done.stdout)["runs"]["kept"]["steps"]) == (1, 128)
    assert f"{closed} does not answer: Connection refused" in done.stderr
    assert f"{server.address} does not answer" in done.stderr
    assert "is not HOST:METRICS_PORT" in run_cli("top", "host:port").stderr


def test_the_live_table_follows_the_server_until_ctrl_c():
    with Server() as server, Client(server.address, run="live", actor="late") as client:
        command = [*ADVANTAGED, "top", f"--metrics-port={urlsplit(server.metrics_url).port}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as live:
            try:
                assert any("No run yet" in line for line in live.stdout)
                Run(0).send_nan(client, "late", 3)
                assert any(line.split() == ["late", "3"] for line in live.stdout)
            finally:
                live.send_signal(signal.SIGINT)
            live.stdout.read()
        assert live.returncode == 0
