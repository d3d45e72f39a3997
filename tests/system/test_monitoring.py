"""The shipped dashboard and alerts, against a real Prometheus that scrapes a loaded server."""

import json
import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest

from advantaged.client import GAE, Client, InvalidRolloutError, Rollout
from tests.support.problems import plain_rollout
from tests.support.servers import Server, http_get, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
ALERTS = DEPLOY / "prometheus/alerts.yml"
PANELS = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]


class Prometheus:
    def __init__(self, address):
        self._address = address

    def get(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urlencode(parameters)}"
        return json.loads(http_get(url))["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]

    def scrapes(self):
        with suppress(OSError):  # It is still starting.
            return sum(self.values("sum_over_time(up[10m])"))
        return 0

    def firing(self):
        alerts = self.get("alerts")["alerts"]
        return {alert["labels"]["alertname"] for alert in alerts if alert["state"] == "firing"}


def promtool(*arguments, stdin=None):
    done = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def replica(request):
    with Server("--workers", request.param) as server:
        yield server


@pytest.fixture(scope="module")
def prometheus(replica, tmp_path_factory):
    """A Prometheus with the shipped alerts that has scraped the replica under load."""
    directory = tmp_path_factory.mktemp("prometheus")
    targets = [{"targets": [urlsplit(replica.metrics_url).netloc]}]
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "advantaged", "static_configs": targets}],
    }
    (directory / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        *("prometheus", "--log.level=warn", f"--web.listen-address={address}"),
        *(f"--config.file={directory}/prometheus.yml", f"--storage.tsdb.path={directory}/data"),
    ]
    with subprocess.Popen(command) as process, Client(replica.address) as client:
        try:
            api = Prometheus(address)
            wait_until(api.scrapes, 60, "the first scrape")

            def loaded_for_a_few_scrapes():
                list(client.pipeline([plain_rollout(128, 8)] * 16, GAE()))
                return api.scrapes() >= 5

            wait_until(loaded_for_a_few_scrapes, 30)
            yield api
        finally:
            process.kill()


def test_every_dashboard_query_returns_data(prometheus):
    assert prometheus.get("label/job/values") == ["advantaged"]
    idle = set()
    for panel in PANELS:
        for target in panel["targets"]:
            query = target["expr"].replace("$job", "advantaged").replace("$__rate_interval", "1m")
            values = prometheus.values(query)
            assert values and np.isfinite(values).all(), query
            if not any(values):
                idle.add(panel["title"])
    assert idle <= {"Errors by reason", "Calls ended, by status", "Open streams", "Buffered bytes"}


def test_the_alerts_read_series_that_exist(prometheus):
    selectors = re.findall(r"\b(?:advantaged_\w+|up)\b(?:\{.*?\})?", ALERTS.read_text())
    assert selectors
    assert [selector for selector in selectors if not prometheus.values(selector)] == []


def test_one_rollout_with_a_nan_fires_the_alert(replica, prometheus):
    assert prometheus.firing() == set()
    with Client(replica.address) as client, pytest.raises(InvalidRolloutError):
        client.compute(Rollout(rewards=[1.0, np.nan], values=[0.0, 0.0], last_values=0.0), GAE())
    assert wait_until(prometheus.firing, what="an alert") == {"AdvantagedNonFiniteRollouts"}


def test_promtool_accepts_the_metrics(replica, prometheus):
    promtool("check", "metrics", stdin=http_get(replica.metrics_url))


def test_promtool_accepts_the_configuration():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_every_alert_has_unit_tests_and_passes_them():
    tests = ALERTS.with_name("alerts_test.yml")
    promtool("test", "rules", tests)
    tested = set(re.findall(r"alertname: (\w+)", tests.read_text()))
    assert tested == set(re.findall(r"alert: (\w+)", ALERTS.read_text()))
