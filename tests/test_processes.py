"""What the client does to its process: on import, at a fork, and on Ctrl-C."""

import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from advantaged.client import GAE, AdvantagedError, Client
from tests.support.problems import plain_rollout
from tests.support.servers import Server, wait_until

ROLLOUT = plain_rollout(16, 4)


def run(code, *arguments):
    """The words that a new interpreter prints."""
    environment = {k: v for k, v in os.environ.items() if k != "GRPC_ENABLE_FORK_SUPPORT"}
    command = [sys.executable, "-c", code, *arguments]
    options = {"env": environment, "cwd": Path(__file__).parents[1], "timeout": 120}
    return subprocess.check_output(command, text=True, **options).split()


def test_importing_the_client_loads_no_server_code():
    modules = run("import sys, advantaged.client; print(*sys.modules)")
    heavy = ("advantaged.server", "advantaged.engine", "advantaged.cli.", "prometheus", "click")
    assert "advantaged.client" in modules
    assert not [name for name in modules if name.startswith(heavy)]


def test_importing_starts_no_thread_and_nothing_changes_the_environment(server):
    code = """
import os, sys, threading
before = dict(os.environ)
from advantaged.client import *
print(threading.active_count())
Client(sys.argv[1]).compute(Rollout(rewards=[1], last_values=0), MonteCarlo())
print(os.environ == before)
"""
    assert run(code, server.address) == ["1", "True"]


def test_the_client_works_without_what_windows_lacks(server):
    code = """
import asyncio, concurrent.futures.thread, os, random, ssl, sys
import google.protobuf.message, grpc, numpy
sys.platform = "win32"
sys.modules.update(uvloop=None, resource=None, fcntl=None)
del os.fork, os.register_at_fork
from advantaged.client import *
print(Client(sys.argv[1]).compute(Rollout(rewards=[3], last_values=0), MonteCarlo()).returns[0])
"""
    assert run(code, server.address) == ["3.0"]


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


@pytest.mark.parametrize("first", ["ours", "theirs"])
def test_forked_children_are_unharmed_and_so_are_the_parents_calls(server, first):
    code = """
import multiprocessing, sys, time, grpc
from advantaged.client import *

def theirs():
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    channel = grpc.insecure_channel(sys.argv[1], options)
    channel.unary_unary("/advantaged.v1.AdvantageService/GetInfo")(b"", timeout=10)
    return channel

kept = sys.argv[2] == "theirs" and theirs()
step = Rollout(rewards=[1], last_values=0)
with Client(sys.argv[1]) as client, client.stream(MonteCarlo(1), batch_shape=()) as stream:
    for work in [lambda: time.sleep(0.03)] * 20 + [theirs] * 3:
        client.compute(step, MonteCarlo())
        stream.push(step)
        child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        child.start()
        child.join(10)
        print(child.exitcode)
    print(stream.flush()[0].returns[0])
"""
    assert run(code, server.address, first) == ["0"] * 23 + ["23.0"]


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


@pytest.mark.parametrize(
    ("call", "times"),
    [
        ("client.compute(small, GAE())", 3000),
        ("client.submit(small, GAE()).result()", 3000),
        ("list(client.pipeline(itertools.repeat(large, 20), GAE()))", 400),
    ],
    ids=["compute", "submit", "pipeline"],
)
def test_interrupts_at_any_moment_leave_nothing_behind(call, times):
    code = f"""
import itertools, random, signal, sys, threading, psutil
from advantaged.client import *
from tests.support.problems import plain_rollout

client, small, large = Client(sys.argv[1]), plain_rollout(16, 4), plain_rollout(256, 256)
{call}
before = psutil.Process().memory_info().rss
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
for _ in range({times}):
    try:
        # It repeats, since Python drops an exception that is raised in a finalizer.
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3), 0.5)
        while True:
            {call}
    except KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 0)
{call}
print(threading.active_count(), (psutil.Process().memory_info().rss - before) >> 20)
client.close()
"""
    with Server() as server:
        threads, grown_mib = map(int, run(code, server.address))
        streams = server.metric("grpc_server_started_total")
    assert threads == 3  # The caller's, ours and gRPC's.
    assert grown_mib < 100
    assert streams < 30
