"""Asking gRPC's health service, over a client's own channel and credentials."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from advantaged.client.base import BaseClient
from advantaged.client.failures import with_hint
from advantaged.client.network import network_loop
from advantaged.model import UnavailableError


def health_status(client: BaseClient) -> str:
    """The status by name, such as "SERVING", within the client's timeout and with no retry."""
    connection, settings = client._connection, client._settings

    async def check() -> str:
        try:
            stub: Any = health_pb2_grpc.HealthStub(await connection.channel())
            reply = await stub.Check(health_pb2.HealthCheckRequest(), timeout=settings.timeout)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(
                f"{settings.target} does not answer: {with_hint(str(error.details()))}"
            ) from None
        return str(reply.ServingStatus.Name(reply.status))

    return asyncio.run_coroutine_threadsafe(check(), network_loop()).result()
