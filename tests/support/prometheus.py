"""A real Prometheus with the shipped alerts, and the shipped dashboard's panels."""

import json
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from tests.support.servers import http_get, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
ALERTS = DEPLOY / "prometheus/alerts.yml"
_PANELS = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
_ROW = [panel["title"] for panel in _PANELS].index("Runs")
SERVICE_PANELS, RUN_PANELS = _PANELS[:_ROW], _PANELS[_ROW + 1 :]


class Prometheus:
    """It scrapes `replicas` twice a second, and has begun to when the `with` block starts."""

    def __init__(self, replicas, directory):
        self._replicas = len(replicas)
        targets = [{"targets": [urlsplit(replica.metrics_url).netloc for replica in replicas]}]
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": [{"job_name": "advantaged", "static_configs": targets}],
        }
        (directory / "prometheus.yml").write_text(json.dumps(config))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._address = f"127.0.0.1:{probe.getsockname()[1]}"
        self._command = [
            *("prometheus", "--log.level=warn", f"--web.listen-address={self._address}"),
            *(f"--config.file={directory}/prometheus.yml", f"--storage.tsdb.path={directory}/data"),
        ]

    def __enter__(self):
        self._process = subprocess.Popen(self._command)
        try:
            wait_until(self.scrapes, 60, "the first scrape")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def get(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urlencode(parameters)}"
        return json.loads(http_get(url))["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]

    def scrapes(self):
        """How often the replica that was scraped least has been."""
        with suppress(OSError):  # It is still starting.
            counts = self.values("sum_over_time(up[10m])")
            return min(counts) if len(counts) == self._replicas else 0
        return 0

    def wait_for_scrapes(self, count):
        enough = self.scrapes() + count
        wait_until(lambda: self.scrapes() >= enough, 60, "more scrapes")

    def firing(self):
        alerts = self.get("alerts")["alerts"]
        return {alert["labels"]["alertname"] for alert in alerts if alert["state"] == "firing"}
