"""`advantaged serve`, from settings to exit."""

from contextlib import closing

from prometheus_client import ProcessCollector

from advantaged.server import metrics
from advantaged.server.address import claim
from advantaged.server.logs import configure_logs, log
from advantaged.server.monitoring import Monitoring
from advantaged.server.runs.reports import Runs
from advantaged.server.security import Security
from advantaged.server.settings import Settings
from advantaged.server.supervisor import Supervisor
from advantaged.server.worker import run_worker


def serve(requested: Settings) -> None:
    """Serve until told to stop. Raises StartupError if it cannot begin."""
    configure_logs(requested)
    security = Security(requested)
    runs = Runs()

    def announce() -> None:
        log.info(
            "listening on %s (%s), metrics on %s, workers: %d",
            *(settings.address, security.describe(), monitoring.url, settings.workers),
            extra={"address": settings.address, "metrics": monitoring.url},
        )

    def begin_stop() -> None:
        monitoring.stopping = True
        log.info("stopping within %g s", settings.grace_seconds)

    with claim(requested) as settings:
        if settings.workers == 1:
            ProcessCollector(registry=metrics.REGISTRY)
            runs.follow_this_process()
            monitoring = Monitoring(settings, metrics.REGISTRY, runs)
            run_worker(settings, security, announce, begin_stop)
        else:
            with closing(Supervisor(settings, security, runs)) as supervisor:
                monitoring = Monitoring(settings, supervisor.registry, runs)
                supervisor.run(monitoring.serving_workers, announce)
                begin_stop()
