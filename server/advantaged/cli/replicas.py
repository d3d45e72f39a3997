"""Reading /metrics from replicas."""

import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from advantaged.server.settings import Settings

_TIMEOUT_SECONDS = 3.0
_MAX_PAGE_BYTES = 64 << 20  # Several times the largest that a replica can give.
_THREADS = 32


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, target: str, default_port: int = Settings.metrics_port) -> "Address":
        """From HOST, HOST:PORT, or the URL in the server's start-up line."""
        with suppress(ValueError):
            url = urlsplit(target if target.startswith("http://") else f"//{target}")
            if url.hostname and url.path in ("", "/", "/metrics"):
                return cls(url.hostname, url.port or default_port)
        raise ValueError(f"{target!r} is not HOST:METRICS_PORT, such as 10.0.0.7:9464")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def read_samples(replica: Address) -> list[Sample]:
    with closing(HTTPConnection(*replica, _TIMEOUT_SECONDS)) as connection:
        connection.request("GET", "/metrics")
        page = connection.getresponse().read(_MAX_PAGE_BYTES)
    if b"advantaged_build_info" not in page:
        raise HTTPException
    families = text_string_to_metric_families(page.decode())
    return [sample for family in families for sample in family.samples]


def read_all(targets: Sequence[Address]) -> dict[Address, list[Sample] | str]:
    """The samples of each replica behind the targets, or why it gave none."""
    with ThreadPoolExecutor(_THREADS) as pool:
        replicas = sorted({replica for found in pool.map(_resolve, targets) for replica in found})
        return dict(zip(replicas, pool.map(_read_or_explain, replicas), strict=True))


def _resolve(target: Address) -> list[Address]:
    """A name may stand for several replicas. One family of addresses counts each of them once."""
    try:
        found = socket.getaddrinfo(*target, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return [target]  # Reading it gives the reason.
    first = min(family for family, *_ in found)
    return [Address(str(at[0]), target.port) for family, *_, at in found if family == first]


def _read_or_explain(replica: Address) -> list[Sample] | str:
    try:
        return read_samples(replica)
    except OSError as error:
        return error.strerror or str(error)
    except (HTTPException, ValueError):
        return "it is not the metrics port of an advantaged server"
