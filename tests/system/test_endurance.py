"""Long runs leave nothing behind, at either end."""

import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from advantaged import engine
from advantaged.client import GAE, Client, NonFiniteError
from tests.support.problems import plain_rollout
from tests.support.servers import MIB, Server


def usage(server):
    """Rows: the client and the server. Columns: MiB, threads and file descriptors."""
    processes = psutil.Process(), psutil.Process(server.process.pid)
    return np.array([(p.memory_info().rss / MIB, p.num_threads(), p.num_fds()) for p in processes])


def test_one_step_pushes_keep_memory_flat(request):
    steps = 100_000 if request.config.getoption("--full") else 30_000
    rollout = plain_rollout(steps, 8, ends=0.001)
    expected, answered, marks = engine.compute(rollout, GAE()).advantages, 0, []

    def verify(results):
        nonlocal answered
        for result in results:
            assert np.abs(result.advantages[0] - expected[answered]).max() < 1e-4
            answered += 1

    with Server() as server, Client(server.address) as client:
        with client.stream(GAE(), batch_shape=(8,)) as stream:
            for t in range(steps):
                fields = {n: getattr(rollout, n)[t] for n in ("rewards", "values", "terminated")}
                verify(stream.step(**fields, autoreset="same_step"))
                if (t + 1) % (steps // 5) == 0:
                    marks.append((time.monotonic(), usage(server)[:, 0]))
            verify(stream.flush(rollout.last_values))
        times, memory = map(np.array, zip(*marks, strict=True))
    print(f"\nseconds per {steps // 5} pushes {np.diff(times).round(2)}; MiB\n{memory.T.round()}")
    assert answered == steps
    assert (memory[-1] - memory[0] < 10).all()


def one_round(client, address, small, large):
    client.compute(large, GAE(), normalize=True)
    client.compute_episodes([small] * 5, GAE())
    assert len(list(client.pipeline([small] * 60, GAE()))) == 60
    next(client.pipeline([small] * 60, GAE()))  # Abandoned.
    with client.stream(GAE(), batch_shape=(8,)) as stream:
        assert len([r for _ in range(6) for r in stream.push(small)] + stream.flush()) == 6
    with pytest.raises(NonFiniteError):
        client.compute(replace(small, last_values=np.nan), GAE())
    Client(address).compute(small, GAE())  # Never closed.


def test_a_soak_keeps_memory_threads_and_descriptors_flat(request):
    seconds = 600 if request.config.getoption("--full") else 30
    small, large = plain_rollout(128, 8), plain_rollout(512, 1024)
    samples = []
    with Server() as server, Client(server.address) as client:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            one_round(client, server.address, small, large)
            samples.append(usage(server))
    fifths = np.array([np.median(part, axis=0) for part in np.array_split(samples, 5)])
    print(f"\n{len(samples)} rounds; by fifths, MiB, threads and descriptors of client and server")
    print(fifths.reshape(5, -1).T.round())
    assert (fifths[-1] - fifths[1] <= [25, 6, 6]).all()
