"""The HTTP port: /metrics for Prometheus, and /healthz for probes that have no credentials."""

import platform
import socket
import threading
import time
from collections.abc import Iterable
from importlib.metadata import version
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, Info, make_wsgi_app

from advantaged.server.address import listening_socket
from advantaged.server.logs import log
from advantaged.server.runs.reports import Runs
from advantaged.server.settings import Settings, StartupError

HEARTBEAT_TIMEOUT_SECONDS = 10.0


class _QuietHandler(WSGIRequestHandler):
    timeout = 30  # A client that sends nothing must not keep its thread and descriptor.

    def log_message(self, *_: object) -> None:
        pass


class _HttpServer(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket) -> None:
        super().__init__(listener.getsockname(), _QuietHandler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.server_name, self.server_port = listener.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, *_: object) -> None:
        log.debug("an HTTP request failed", exc_info=True)


class Monitoring:
    def __init__(self, settings: Settings, registry: CollectorRegistry, runs: Runs) -> None:
        self._registry = registry
        self._runs = runs
        self.stopping = False
        build = {"version": version("advantaged"), "python": platform.python_version()}
        Info("advantaged_build", "The running release.", registry=registry).info(build)
        try:
            listener = listening_socket(settings.host, settings.metrics_port)
        except OSError as error:
            address = settings.on_host(settings.metrics_port)
            cause = str(error.strerror).split(" (")[0]
            raise StartupError(
                f"cannot serve metrics on {address}: {cause}; set --metrics-port"
            ) from None
        server = _HttpServer(listener)
        server.set_app(self._app)
        threading.Thread(target=server.serve_forever, name="monitoring", daemon=True).start()
        self.url = f"http://{settings.on_host(server.server_port)}/metrics"

    def serving_workers(self) -> int:
        return int(self._registry.get_sample_value("advantaged_workers") or 0)

    def _healthy(self) -> bool:
        beat = self._registry.get_sample_value("advantaged_heartbeat_timestamp_seconds") or 0
        return not self.stopping and time.time() - beat < HEARTBEAT_TIMEOUT_SECONDS

    def _app(self, environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] != "/healthz":
            page = CollectorRegistry()
            page.register(self._registry)
            page.register(self._runs.page(environ))
            return list(make_wsgi_app(page)(environ, respond))
        healthy = self._healthy()
        respond("200 OK" if healthy else "503 Unavailable", [("Content-Type", "text/plain")])
        return [b"SERVING\n" if healthy else b"NOT_SERVING\n"]
