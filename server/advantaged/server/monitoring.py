"""The HTTP port: /metrics for Prometheus, and /healthz for probes that have no credentials."""

import platform
import time
from collections.abc import Iterable
from importlib.metadata import version
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, Info, make_wsgi_app, start_http_server

from advantaged.server.runs.reports import Runs
from advantaged.server.settings import Settings, StartupError

_HEARTBEAT_TIMEOUT_SECONDS = 10.0


class Monitoring:
    def __init__(self, settings: Settings, registry: CollectorRegistry, runs: Runs) -> None:
        self._registry = registry
        self._runs = runs
        self.stopping = False
        build = {"version": version("advantaged"), "python": platform.python_version()}
        Info("advantaged_build", "The running release.", registry=registry).info(build)
        try:
            server, _ = start_http_server(settings.metrics_port, settings.host, registry)
        except OSError as error:
            address = settings.on_host(settings.metrics_port)
            raise StartupError(
                f"cannot serve metrics on {address}: {error.strerror}; set --metrics-port"
            ) from None
        server.set_app(self._app)
        self.url = f"http://{settings.on_host(server.server_port)}/metrics"

    def serving_workers(self) -> int:
        return int(self._registry.get_sample_value("advantaged_workers") or 0)

    def _healthy(self) -> bool:
        beat = self._registry.get_sample_value("advantaged_heartbeat_timestamp_seconds") or 0
        return not self.stopping and time.time() - beat < _HEARTBEAT_TIMEOUT_SECONDS

    def _app(self, environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] != "/healthz":
            page = CollectorRegistry()
            page.register(self._registry)
            page.register(self._runs.page(environ))
            return list(make_wsgi_app(page)(environ, respond))
        healthy = self._healthy()
        respond("200 OK" if healthy else "503 Unavailable", [("Content-Type", "text/plain")])
        return [b"SERVING\n" if healthy else b"NOT_SERVING\n"]
