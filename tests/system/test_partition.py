"""A replica whose packets vanish mid-run: no reset, no refusal, and DNS still lists it."""

from tests.support.namespaces import Cluster
from tests.support.servers import wait_until


def test_actors_move_to_the_other_replica_and_lose_nothing(capsys):
    timeout = 30  # An actor that waited longer for an answer would report UnavailableError.
    with Cluster() as cluster:
        hosts = cluster.host(), cluster.host()
        cluster.publish(hosts)
        first = cluster.replica(hosts[0])
        actors = cluster.actors(6, timeout)
        actors.wait_for_progress()
        second = cluster.replica(hosts[1])  # Late, so that the streams are on the first.

        first.host.partition()
        assert first.metric("advantaged_active_streams") >= 2
        actors.wait_for_progress(2 * timeout)
        report = actors.finish()
        assert second.metric("advantaged_steps_total") > 0

    assert [actor["error"] for actor in report] == [None] * 6
    pauses = {
        call: round(max(actor["pause"] for actor in report if actor["call"] == call), 1)
        for call in ("compute", "pipeline", "stream")
    }
    with capsys.disabled():
        print(f"\nlongest pause in a partition, in seconds (the target is under 15): {pauses}")


def test_with_no_other_replica_every_call_raises_unavailable():
    with Cluster() as cluster:
        replica = cluster.replica(cluster.host())
        cluster.publish([replica.host])
        actors = cluster.actors(3, timeout=4)
        actors.wait_for_progress()

        replica.host.partition()
        wait_until(lambda: all(a["error"] for a in actors.report()), 30, "the actors to give up")
        for actor in actors.finish():
            assert actor["error"].startswith("UnavailableError"), actor
