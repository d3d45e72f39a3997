"""One open gRPC stream, with a thread that reads it into a mailbox."""

import threading
import time
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

import grpc

from advantaged.client.failures import describe, final_error
from advantaged.client.waiting import Mailbox
from advantaged.model import AdvantagedError
from advantaged.wire.protocol import (
    MAX_MESSAGE_BYTES_HEADER,
    MAX_REQUEST_STEPS_HEADER,
    SERVICE,
    SPLITS_HEADER,
)

if TYPE_CHECKING:
    from advantaged.client.connection import Connection

# A stream stays with its replica, so each is replaced now and then to let the balancer choose.
_LIFETIME_SECONDS = {"ComputeStream": 5.0, "ContinueRollout": 30.0}
_FINISH_SECONDS = 0.1


class Limits(NamedTuple):
    message_bytes: int
    request_steps: int

    def excess(self, nbytes: int, steps: int) -> str | None:
        """How a message of this size breaks a limit, if it does."""
        if nbytes > self.message_bytes:
            size, limit, name = f"{nbytes} bytes", self.message_bytes, "max_message_bytes"
        elif steps > self.request_steps:
            size, limit, name = f"{steps} steps", self.request_steps, "max_request_steps"
        else:
            return None
        return f"has {size}, over the server's limit of {limit} ({name})"


class Ending(NamedTuple):
    why: str
    at: float
    final: AdvantagedError | None = None
    """Set if trying again cannot help."""


class Link:
    """Posts (self, event) to `mailbox`: None once open, each response, and at last an Ending.

    A link with `retry_delay` waits that long, and then until some server can be reached.
    """

    def __init__(
        self,
        connection: "Connection",
        method: str,
        mailbox: Mailbox,
        retry_delay: float | None = None,
    ) -> None:
        self.mailbox = mailbox
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self.send = self._outbox.put
        self._cancelled = threading.Event()
        self._call: Any = None
        self._stale_at = float("inf")
        self._thread = threading.Thread(
            target=self._run, args=(connection, method, retry_delay), name="advantaged", daemon=True
        )
        self._thread.start()

    def is_stale(self) -> bool:
        return time.monotonic() > self._stale_at

    def finish(self, wait: bool = False) -> None:
        """Say that nothing more will be sent."""
        self.send(None)
        if wait and self._thread is not threading.current_thread():
            self._thread.join(_FINISH_SECONDS)

    def cancel(self) -> None:
        self._cancelled.set()
        if self._call is not None:
            self._call.cancel()

    def _run(self, connection: "Connection", method: str, retry_delay: float | None) -> None:
        why, final = "the server ended the stream", None
        try:
            if not self._cancelled.wait(retry_delay or 0):
                # Until a TLS client has been let in once, it must see why attempts fail.
                proven = connection.limits is not None or not connection.settings.uses_tls
                self._read(connection, method, wait_for_ready=proven and retry_delay is not None)
        except grpc.RpcError as error:
            why, final = (
                describe(error, connection.settings),
                final_error(error, connection.settings),
            )
            error.__traceback__ = None  # The error is the call, which this frame must not keep.
        except AdvantagedError as error:
            final = error
        except (OSError, ValueError) as error:  # DNS failed, or the channel has just been closed.
            why = str(error)
        self._stale_at, self._call = 0.0, None
        self.finish()
        self.mailbox.put((self, Ending(why, time.monotonic(), final)))

    def _read(self, connection: "Connection", method: str, wait_for_ready: bool) -> None:
        stub: Any = connection.channel().stream_stream(f"/{SERVICE}/{method}")
        self._call = call = stub(
            iter(self._outbox.get, None),
            metadata=(*connection.credentials.metadata(), (SPLITS_HEADER, "1")),
            wait_for_ready=wait_for_ready,
        )
        if self._cancelled.is_set():
            call.cancel()
        headers = dict(call.initial_metadata() or ())
        if MAX_MESSAGE_BYTES_HEADER in headers:
            connection.limits = Limits(
                int(headers[MAX_MESSAGE_BYTES_HEADER]), int(headers[MAX_REQUEST_STEPS_HEADER])
            )
            self._stale_at = time.monotonic() + _LIFETIME_SECONDS[method]
            self.mailbox.put((self, None))
        for response in call:
            self.mailbox.put((self, response))
            del response
