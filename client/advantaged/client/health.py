"""Asking gRPC's health service, over a client's own channel and credentials."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from advantaged.client.base import BaseClient
from advantaged.client.failures import with_hint
from advantaged.model import UnavailableError


def health_status(client: BaseClient) -> str:
    """A lone target's status, such as "SERVING", within the client's timeout and with no retry."""
    connection, settings = client._connection, client._settings

    async def check() -> str:
        try:
            channel: Any = connection.channels.next_channel()
            stub: Any = health_pb2_grpc.HealthStub(channel)
            reply = await stub.Check(health_pb2.HealthCheckRequest(), timeout=settings.timeout)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(
                f"{settings.target} does not answer: {with_hint(str(error.details()))}"
            ) from None
        return str(reply.ServingStatus.Name(reply.status))

    return asyncio.run_coroutine_threadsafe(check(), connection.loop()).result()
