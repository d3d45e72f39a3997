"""The shipped dashboard and alerts, against a real Prometheus that scrapes a loaded server."""

import re
import subprocess

import numpy as np
import pytest

from advantaged.client import GAE, Client, InvalidRolloutError, Rollout
from tests.support.problems import plain_rollout
from tests.support.prometheus import ALERTS, DEPLOY, SERVICE_PANELS, Prometheus
from tests.support.servers import Server, http_get, wait_until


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
    with (
        Prometheus([replica], tmp_path_factory.mktemp("prometheus")) as api,
        Client(replica.address) as client,
    ):

        def loaded_for_a_few_scrapes():
            list(client.pipeline([plain_rollout(128, 8)] * 16, GAE()))
            return api.scrapes() >= 5

        wait_until(loaded_for_a_few_scrapes, 30)
        yield api


def test_every_dashboard_query_returns_data(prometheus):
    assert prometheus.get("label/job/values") == ["advantaged"]
    idle = set()
    for panel in SERVICE_PANELS:
        for target in panel["targets"]:
            query = target["expr"].replace("$job", "advantaged").replace("$__rate_interval", "1m")
            values = prometheus.values(query)
            assert values and np.isfinite(values).all(), query
            if not any(values):
                idle.add(panel["title"])
    assert idle <= {"Errors by reason", "Calls ended, by status", "Open streams", "Buffered bytes"}


def test_the_alerts_read_series_that_exist(prometheus):
    service_rules = ALERTS.read_text().partition("name: advantaged-runs")[0]
    selectors = re.findall(r"\b(?:advantaged_\w+|up)\b(?:\{.*?\})?", service_rules)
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
