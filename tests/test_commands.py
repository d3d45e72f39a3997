"""demo, health and bench."""

import json
import re
from urllib.parse import urlsplit

from tests.support.servers import Server, run_cli


def test_demo_shows_the_worked_example_throughput_latency_and_the_bad_actor():
    run = run_cli("demo", env={"ADVANTAGED_WORKERS": "for some other server"})
    assert run.returncode == 0, run.stderr
    assert re.search(r"(?s)2\.4895.*[1-9][\d,]* steps/s.*p50 \d.*p99 \d", run.stdout)
    assert re.search(r"\ndemo +[1-9].* 5\n  actor-3 +5\n$", run.stdout)


def test_health_and_bench_fail_plainly_once_the_server_is_gone():
    with Server("--workers=auto") as server:
        local = {"ADVANTAGED_METRICS_PORT": str(urlsplit(server.metrics_url).port)}
        for run in (run_cli("health", server.address), run_cli("health", env=local)):
            assert (run.returncode, run.stdout) == (0, "SERVING\n")
        server.stop()
    for run in (
        run_cli("health", server.address),
        run_cli("health", env=local),
        run_cli("bench", server.address, "--timeout=0.2"),
    ):
        assert run.returncode == 1
        assert "answer" in run.stderr
        assert "Traceback" not in run.stderr


def test_bench_reports_what_the_server_counted(server):
    before = server.metric("advantaged_steps_total")
    flags = "--shape=32x4", "--estimator=VTrace", "--actors=2", "--duration=0.3", "--json"
    figures = json.loads(run_cli("bench", server.address, *flags).stdout)
    warm_ups = 2
    assert (
        server.metric("advantaged_steps_total") - before == (figures["rollouts"] + warm_ups) * 128
    )
    assert 0 < figures["p50_seconds"] <= figures["p99_seconds"]
