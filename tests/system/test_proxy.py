"""The server behind nginx, as shipped and as nginx comes."""

import re
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from advantaged import engine
from advantaged.client import GAE, AdvantagedError, Client, NonFiniteError, UnavailableError
from tests.support.problems import plain_rollout
from tests.support.reference import assert_same
from tests.support.servers import Server, run_cli, wait_until

SHIPPED = (Path(__file__).parents[2] / "deploy/nginx/advantaged.conf").read_text()
AROUND = """
daemon off;
master_process off;
user root;
pid pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    {}
}}
"""
LARGE = plain_rollout(512, 1024)


@contextmanager
def nginx(site, server, directory):
    """The address of an nginx with this site before the server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    site = site.replace("127.0.0.1:50051", server.address).replace(":50052", f":{port}")
    (directory / "nginx.conf").write_text(AROUND.format(site))
    with subprocess.Popen(["nginx", "-p", directory, "-c", "nginx.conf", "-e", "log"]) as process:
        try:
            wait_until(lambda: (directory / "pid").exists() or process.poll() is not None)
            assert process.poll() is None, (directory / "log").read_text()
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


def test_the_shipped_configuration_carries_every_kind_of_call(tmp_path):
    long = plain_rollout(1_000_000, 1, ends=0)  # It travels in parts.
    with (
        Server(env={"ADVANTAGED_TOKEN": "secret"}) as server,
        nginx(SHIPPED, server, tmp_path) as address,
        Client(address, token="secret") as client,
    ):
        for rollout in (LARGE, long):
            assert_same(client.compute(rollout, GAE()), engine.compute(rollout, GAE()))
        assert len(list(client.pipeline([LARGE] * 10, GAE()))) == 10
        with client.stream(GAE(), batch_shape=(1024,)) as stream:
            results = [*stream.push(LARGE), *stream.flush()]
        assert_same(results[0], engine.compute(LARGE, GAE()))
        spoiled = plain_rollout(4, 2)
        spoiled.rewards[1, 1] = np.nan
        with pytest.raises(NonFiniteError):
            client.compute(spoiled, GAE())
        assert run_cli("health", address).returncode == 0

        server.stop()
        server.start()
        assert_same(client.compute(LARGE, GAE()), engine.compute(LARGE, GAE()))


def test_the_default_limit_on_a_body_is_named_without_waiting_for_the_timeout(server, tmp_path):
    default = re.sub(r"client_\w+ .*;", "", SHIPPED)
    with nginx(default, server, tmp_path) as address, Client(address, timeout=None) as client:
        with pytest.raises(AdvantagedError, match="client_max_body_size") as caught:
            client.compute(LARGE, GAE())
        assert not isinstance(caught.value, UnavailableError)
