import asyncio

import pytest
from hypothesis import HealthCheck, settings

from advantaged import engine
from advantaged.client import AsyncClient, Client
from tests.support.servers import Server

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=5000)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the system tests at full size")


@pytest.fixture(scope="session")
def server():
    with Server() as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with Client(server.address) as connected:
        yield connected


@pytest.fixture(scope="session")
def stub(server):
    return server.stub()


class Awaited:
    """An AsyncClient behind blocking calls."""

    def __init__(self, address):
        self._client = AsyncClient(address)

    def __getattr__(self, name):
        return lambda *args, **kwargs: asyncio.run(getattr(self._client, name)(*args, **kwargs))


@pytest.fixture(scope="session", params=["engine", "Client", "AsyncClient"])
def api(request, server, client):
    """Each way to call `compute` and `compute_episodes`."""
    return {"engine": engine, "Client": client, "AsyncClient": Awaited(server.address)}[
        request.param
    ]
