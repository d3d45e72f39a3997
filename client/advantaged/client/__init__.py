"""Clients of the service, and the model that they speak."""

from advantaged import model
from advantaged.client.aio import AsyncClient, AsyncStream
from advantaged.client.blocking import Client, Stream
from advantaged.model import *  # noqa: F403

__all__ = ["AsyncClient", "AsyncStream", "Client", "Stream"]
__all__ += model.__all__
