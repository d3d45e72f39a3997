"""Replicas that come and go behind one DNS name, as behind a headless Service."""

import signal
import time

from tests.support.namespaces import Cluster
from tests.support.servers import wait_until

STEPS = "advantaged_steps_total"


def test_actors_spread_over_replicas_find_a_new_one_and_survive_losing_one(request, capsys):
    # Actors read DNS again when a connection reaches its age. --full waits for the default.
    flags = [] if request.config.getoption("--full") else ["--max-connection-age-seconds=2"]
    with Cluster() as cluster:
        replicas = [cluster.replica(cluster.host(), *flags) for _ in range(3)]
        cluster.publish([replica.host for replica in replicas])
        actors = cluster.actors(36, timeout=30)
        actors.wait_for_progress()

        def shares():
            steps = [replica.metric(STEPS) for replica in replicas]
            return [round(count / sum(steps), 2) for count in steps]

        wait_until(lambda: min(shares()) > 0.2, 40, "the load to spread")
        spread = shares()

        newcomer = cluster.replica(cluster.host(), *flags)
        replicas.append(newcomer)
        cluster.publish([replica.host for replica in replicas])
        published_at = time.monotonic()
        wait_until(lambda: newcomer.metric(STEPS), 90, "traffic on the fourth replica")
        found_after = time.monotonic() - published_at

        # Kubernetes signals a pod and withdraws its address at once, so DNS may be the later.
        leaver = max(replicas, key=lambda replica: replica.metric("advantaged_active_streams"))
        assert leaver.metric("advantaged_active_streams") > 0
        assert leaver.server.stop(signal.SIGTERM) == 0
        cluster.publish([replica.host for replica in replicas if replica is not leaver])
        actors.wait_for_progress()
        report = actors.finish()

    assert [actor["error"] for actor in report] == [None] * 36
    with capsys.disabled():
        print(f"\nshares of three replicas: {spread}; a fourth had work after {found_after:.1f} s")
