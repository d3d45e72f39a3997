"""The dashboard's row for runs against a real Prometheus, and a flood of names."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from urllib.parse import quote, urlsplit

import grpc
import numpy as np
import psutil
import pytest

from advantaged.client import GAE, Client, VTrace
from tests.support import raw
from tests.support.prometheus import ALERTS, RUN_PANELS, Prometheus
from tests.support.servers import MIB, Server, http_get, wait_until
from tests.support.training import Run, top, workers_of

FIGURES = {
    "Steps a second, by run": "steps",
    "Episodes a second": "episodes",
    "Refusals by actor": "refusals",
    "Reward a step": "reward_mean",
    "Mean advantage": "advantage_mean",
    "Std of advantages": "advantage_std",
    "Explained variance": "explained_variance",
    "Tied groups": "tied_groups",
    "Clipped importance ratios": "clipped_ratios",
}


def panels(prometheus, run, seconds):
    """What each panel shows for the run over the last `seconds`, with rates as counts."""
    shown = {}
    for panel in RUN_PANELS:
        (target,), name = panel["targets"], FIGURES[panel["title"]]
        query = target["expr"].replace("$job", "advantaged").replace("$run", run)
        query = query.replace("$__rate_interval", f"{round(seconds * 1000)}ms")
        series = prometheus.get("query", query=query)["result"]
        values = {each["metric"].get("actor"): float(each["value"][1]) for each in series}
        shown[name] = values if name == "refusals" else values.get(None)
    return shown | {name: shown[name] * seconds for name in ("steps", "episodes")}


def assert_panels_agree(prometheus, runs, since):
    prometheus.wait_for_scrapes(10)
    for name, run in runs.items():
        shown = panels(prometheus, name, time.monotonic() - since)
        print(name, shown, run.figures(), sep="\n")
        for figure, value in run.figures().items():
            # Prometheus stretches each series to the window's edges, which counts feel most.
            share = 0.2 if figure in ("steps", "episodes", "refusals") else 0.02
            slack = 0 if figure == "refusals" else 0.002
            expected = value and pytest.approx(value, rel=share, abs=slack)
            assert shown[figure] == expected, (name, figure)


def test_the_panels_agree_with_the_results_through_restarts_and_a_huge_value(tmp_path):
    runs = {"ppo": Run(0), "offset": Run(1, offset=1e8), "llm": Run(2)}

    def train(replica):
        for _ in range(4):
            for name, run in runs.items():
                with Client(replica.address, run=name) as client:
                    (run.send_responses if name == "llm" else run.send_steps)(client, 10)

    with (
        Server("--workers=2") as first,
        Server() as second,
        Prometheus([first, second], tmp_path) as prometheus,
    ):
        began = time.monotonic()
        train(first)
        train(second)
        for replica, actor, count in ((first, "noisy", 1000), (second, "rare", 1)):
            with Client(replica.address, run="ppo", actor=actor) as client:
                runs["ppo"].send_nan(client, actor, count)
        prometheus.wait_for_scrapes(3)
        for worker in workers_of(first):
            worker.kill()
        wait_until(lambda: first.log().count("replacing it") == 2)
        second.stop()
        second.start(f"--metrics-port={urlsplit(second.metrics_url).port}")
        train(first)
        train(second)
        assert_panels_agree(prometheus, runs, began)

        rules = ALERTS.read_text().partition("name: advantaged-runs")[2]
        series = set(re.findall(r"[\w:]*advantaged_[\w:]+", rules))
        assert [name for name in series if not prometheus.values(name)] == []
        variance = 'run:advantaged_quantity:variance10m{run="offset", quantity="advantage"}'
        std = runs["offset"].figures()["advantage_std"]
        assert prometheus.values(variance) == pytest.approx([std**2], rel=0.05)

        began = time.monotonic()
        for replica in (first, second):
            with Client(replica.address, run="ppo") as client:
                rollout = runs["ppo"].rollout()
                rollout.rewards[5, 0] = 1e150
                client.compute(rollout, VTrace())
        prometheus.wait_for_scrapes(4)
        assert panels(prometheus, "ppo", time.monotonic() - began)["advantage_std"] > 1e100

        began = time.monotonic()
        prometheus.wait_for_scrapes(4)
        for run in runs.values():
            run.forget()
        train(first)
        train(second)
        assert_panels_agree(prometheus, runs, began)


def test_a_flood_of_names_leaves_memory_and_the_page_bounded(request):
    count = 100_000 if request.config.getoption("--full") else 6000
    rollout = Run(0).rollout(2, 1)
    good = raw.request(rollout, GAE())
    bad = raw.request(replace(rollout, rewards=rollout.rewards * np.nan), GAE())
    with Server() as server:
        stub, process = server.stub(), psutil.Process(server.process.pid)

        def call(number):
            name = quote(f'{number}\n"\\\x1b[2J' + "é" * (number % 200))
            run = f"run-{number // 2 % 5}" if number % 2 else name
            with suppress(grpc.RpcError):
                names = [("advantaged-run", run), ("advantaged-actor", name)]
                stub.Compute(bad if number % 2 else good, metadata=names)

        def flood(numbers):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(call, numbers))
            return process.memory_info().rss, len(http_get(server.metrics_url))

        memory_before, page_before = flood(range(2000))
        memory, page = flood(range(2000, count))
        print(f"{count} names: {memory_before / MIB:.0f} to {memory / MIB:.0f} MiB, page {page} B")
        assert memory < memory_before + 16 * MIB
        assert page < 1.2 * page_before < 2 * MIB
        runs = top(server)
        assert sum(run["steps"] for run in runs.values()) == count
        assert sum(sum(run["refusals"].values()) for run in runs.values()) == count / 2
        assert all(line.isprintable() for line in server.log().split("\n"))
