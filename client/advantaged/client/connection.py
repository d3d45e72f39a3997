"""Where callers' threads hand their work to the network thread."""

import asyncio
from bisect import bisect_left
from typing import Any

from advantaged.client import network
from advantaged.client.calls import Call, Calls
from advantaged.client.channels import Channels
from advantaged.client.continuing import Continuing
from advantaged.client.futures import Backlog
from advantaged.client.link import Link
from advantaged.client.settings import Settings
from advantaged.model import AdvantagedError

# Small, middling and large calls each have a stream, so that none queues behind far larger ones.
_SIZE_CLASSES = (128 << 10, 8 << 20)
_FAREWELL_SECONDS = 0.2


class Connection:
    """A client's links. Its coroutines run on the network thread, and the rest on any."""

    def __init__(self, settings: Settings) -> None:
        self.channels = channels = Channels(settings)
        self.backlog = Backlog()
        self._running: set[Link[Any]] = set()
        self._used = False
        # Calls for which their server is too old move to a link that looks for a newer one.
        seeking = Link(Calls(), channels, self._running)
        self._links = [
            Link(Calls(seeking.send), channels, self._running)
            for _ in range(len(_SIZE_CLASSES) + 1)
        ]

    def loop(self) -> asyncio.AbstractEventLoop:
        """The network thread's loop. Raises if the client is closed, or the process forked."""
        loop = network.loop()
        if self.channels.closed:
            raise AdvantagedError("the client is closed")
        if not self._used:
            self._used = True
            network.users.add(self)
        return loop

    def start(self, call: Call[Any]) -> None:
        link = self._links[bisect_left(_SIZE_CLASSES, call.nbytes)]
        self.loop().call_soon_threadsafe(link.send, call)

    def link_for(self, rollout: Continuing) -> Link[Continuing]:
        self.loop()
        return Link(rollout, self.channels, self._running)

    def close(self, wait: bool) -> None:
        """Fail the calls that are waiting, and release the connections."""
        was_closed, self.channels.closed = self.channels.closed, True
        if self._used and not was_closed and not network.is_forked():
            network.run(self.shut_down, wait)

    async def shut_down(self) -> None:
        self.channels.closed = True
        for link in self._running:
            link.close(AdvantagedError("the client is closed"))
        if tasks := [link.task for link in self._running if link.task]:
            await asyncio.wait(tasks, timeout=_FAREWELL_SECONDS)
        await self.disconnect()
        network.users.discard(self)

    async def disconnect(self) -> None:
        """End every stream and connection. Links that still have work will make new ones."""
        while [link for link in self._running if link.cancel_stream()]:
            await asyncio.sleep(0.001)
        await self.channels.disconnect()
