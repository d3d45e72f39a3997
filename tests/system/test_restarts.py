"""Servers are killed, restarted and frozen under running actors. No result is lost or wrong."""

import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest

from advantaged import engine
from advantaged.client import GAE, Client, Result, UnavailableError
from tests.support.problems import plain_rollout, rows
from tests.support.reference import assert_same
from tests.support.servers import Server, wait_until

# Next-step autoreset, so that a stream that resumes wrongly gives wrong numbers.
ROLLOUTS = [
    replace(plain_rollout(1024, 300, seed), autoreset="next_step", starts_with_reset=False)
    for seed in range(5)
]
EXPECTED = [engine.compute(rollout, GAE()) for rollout in ROLLOUTS]
CHUNK_ROWS = 128  # 300 KiB, above what gRPC would retry by itself.


def computing(client, running):
    for number in running:
        assert_same(client.compute(ROLLOUTS[number], GAE()), EXPECTED[number])
        yield


def pipelining(client, running):
    sent = []
    rollouts = (sent.append(number) or ROLLOUTS[number] for number in running)
    received = 0
    for received, result in enumerate(client.pipeline(rollouts, GAE()), 1):
        assert_same(result, EXPECTED[sent[received - 1]])
        yield
    assert received == len(sent)


def streaming(client, running):
    for number in running:
        rollout = ROLLOUTS[number]
        with client.stream(GAE(), batch_shape=(300,)) as stream:
            chunks = (rows(rollout, t, t + CHUNK_ROWS) for t in range(0, 1024, CHUNK_ROWS))
            results = [result for chunk in chunks for result in stream.push(chunk)]
            assert_same(Result.concat(results + stream.flush()), EXPECTED[number])
        yield


@contextmanager
def actors(targets):
    """Runs one actor of each kind. Gives the times of each one's results."""
    stop = threading.Event()
    times = {kind: [] for kind in (computing, pipelining, streaming)}

    def act(kind):
        running = itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(range(5)))
        with Client(targets) as client:
            for _ in kind(client, running):
                times[kind].append(time.monotonic())

    def progress():
        counts = [len(each) for each in times.values()]
        wait_until(
            lambda: (
                any(future.done() and future.result() for future in futures)
                or all(
                    len(each) > count + 3
                    for each, count in zip(times.values(), counts, strict=True)
                )
            ),
            60,
        )

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(act, kind) for kind in times]
        try:
            progress()
            yield progress
            progress()
        finally:
            stop.set()
        for future in futures:
            future.result()
    pause = max(b - a for each in times.values() for a, b in itertools.pairwise(each))
    counts = {kind.__name__: len(each) for kind, each in times.items()}
    print(f"\nresults checked: {counts}; longest pause {pause:.1f} s")


@pytest.mark.parametrize(
    ("number", "short", "full", "status"),
    [(signal.SIGKILL, 10, 100, -signal.SIGKILL), (signal.SIGTERM, 4, 40, 0)],
    ids=["kills", "rolling restarts"],
)
def test_results_outlive_their_servers(request, number, short, full, status):
    rng, in_flight = random.Random(0), 0
    with Server() as a, Server() as b, actors([a.address, b.address]) as progress:
        for turn in range(full if request.config.getoption("--full") else short):
            server = (a, b)[turn % 2]
            time.sleep(rng.uniform(0, 0.2))
            in_flight += server.metric("advantaged_active_streams")
            assert server.stop(number) == status
            assert "Traceback" not in server.log()
            server.start()
            progress()
    print(f"{turn + 1} stops, with {in_flight:.0f} streams open on the stopped server")
    assert in_flight


def test_a_frozen_server_is_left_for_the_other():
    with Server() as a, Server() as b, actors([a.address, b.address]) as progress:
        busier = max((a, b), key=lambda server: server.metric("advantaged_active_streams"))
        busier.process.send_signal(signal.SIGSTOP)
        time.sleep(1)
        progress()


def test_a_lone_frozen_server_raises_at_the_timeout():
    with Server() as server, Client(server.address, timeout=12) as client:
        client.compute(ROLLOUTS[0], GAE())
        server.process.send_signal(signal.SIGSTOP)
        began = time.monotonic()
        with pytest.raises(UnavailableError, match="no answer for 12 s"):
            client.compute(ROLLOUTS[0], GAE())
        print(f"\ntimeout 12 s, raised after {time.monotonic() - began:.2f} s")
        server.process.send_signal(signal.SIGCONT)
        assert_same(client.compute(ROLLOUTS[1], GAE()), EXPECTED[1])
