"""The Dockerfile, built and run with podman on the base image that .ci/install-tools makes."""

import json
import re
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.certificates import make_certificates
from tests.support.namespaces import Cluster
from tests.support.servers import http_get, wait_until

ROOT = Path(__file__).parents[2]
PODMAN = ["podman", "--runtime=runc"]
CONFINED = [
    *("--pull=never", "--read-only", "--read-only-tmpfs=false", "--cap-drop=ALL"),
    "--security-opt=no-new-privileges",
    # Podman's defaults are above the hard limits of some hosts.
    *("--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"),
    "--health-interval=disable",  # Its timer needs systemd. The tests run the check themselves.
]
CALL = """
import sys
from advantaged.client import GAE, Client, Rollout

with Client(sys.argv[1], tls_ca=sys.argv[2], tls_server_name="localhost", token="secret") as client:
    rollout = Rollout(rewards=[1.0, 2.0, 4.0], values=[0.0, 0.0, 0.0], last_values=0.0)
    print(client.compute(rollout, GAE(gamma=0.5, lam=1)).advantages.tolist())
"""


def podman(*arguments):
    done = subprocess.run([*PODMAN, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def is_healthy(container):
    command = [*PODMAN, "healthcheck", "run", container]
    return subprocess.run(command, capture_output=True).returncode == 0


@contextmanager
def running(*arguments):
    name = f"advantaged-test-{uuid.uuid4().hex[:8]}"
    try:
        podman("run", "--detach", "--name", name, *CONFINED, *arguments)
        yield name
    finally:
        subprocess.run([*PODMAN, "logs", name])  # pytest shows them on a failure.
        podman("rm", "--force", "--ignore", "--time=0", name)


@pytest.fixture(scope="module")
def image():
    tag = f"localhost/advantaged-test:{uuid.uuid4().hex[:8]}"
    podman(
        *("build", "--format=docker", "--pull=never", "--network=host", "--layers=false"),
        *("--build-arg=BASE_IMAGE=localhost/advantaged-test-base", "--tag", tag, ROOT),
    )
    yield tag
    podman("rmi", tag)


def test_hadolint_has_no_complaint():
    done = subprocess.run(["hadolint", ROOT / "Dockerfile"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize(
    ("workers", "mounts", "command"),
    [(1, [], []), (2, ["--tmpfs=/tmp"], ["serve", "--workers", "2"])],
    ids=["default", "two workers"],
)
def test_a_confined_container_serves_over_tls_and_stops_cleanly(
    image, tmp_path, capsys, workers, mounts, command
):
    certificates = make_certificates(tmp_path)
    tmp_path.chmod(0o755)
    security = [
        f"--volume={tmp_path}:/tls:ro",
        "--env=ADVANTAGED_TLS_CERT=/tls/server.pem",
        "--env=ADVANTAGED_TLS_KEY=/tls/server_key.pem",
        "--env=ADVANTAGED_TOKEN=secret",
    ]
    with Cluster() as cluster:
        inside, outside = cluster.host(), cluster.host()
        with running(f"--network=ns:{inside.path}", *security, *mounts, image, *command) as name:
            wait_until(lambda: is_healthy(name), 60, "the image's health check")

            process = Path("/proc", podman("inspect", "--format={{.State.Pid}}", name))
            assert re.search(r"^Uid:\s+65532\s", (process / "status").read_text(), re.M)
            assert re.search(r"^\S+ / \S+ ro,", (process / "mounts").read_text(), re.M)

            def metrics():
                return outside.call(http_get, f"http://{inside.ip}:9464/metrics")

            wait_until(lambda: f"\nadvantaged_workers {workers}.0\n" in metrics(), 60)
            client = [sys.executable, "-c", CALL, f"{inside.ip}:50051", certificates.ca]
            assert json.loads(subprocess.check_output([*outside.prefix, *client])) == [3, 4, 4]
            assert "\nadvantaged_steps_total 3.0\n" in metrics()

            began_at = time.monotonic()
            podman("stop", "-t", 5, name)  # After 5 s it kills, and the exit code is 137.
            seconds = time.monotonic() - began_at
            assert podman("inspect", "--format={{.State.ExitCode}}", name) == "0"
    with capsys.disabled():
        print(f"\npodman stop with --workers {workers}: {seconds:.1f} s")


def test_a_container_that_is_not_serving_is_unhealthy(image):
    with running("--network=none", "--entrypoint=sleep", image, 60) as name:
        assert not is_healthy(name)
        assert "/healthz does not answer" in podman("inspect", name)


def test_the_demo_runs_in_the_image(image):
    output = podman("run", "--rm", "--network=none", *CONFINED, image, "demo")
    assert "steps/s" in output
