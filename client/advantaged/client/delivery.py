"""Messages in order, sent again after a broken connection until they are answered."""

import random
import time
from collections import deque

from advantaged.client.connection import Connection
from advantaged.client.failures import HUNG_UP_AFTER_TLS
from advantaged.client.link import Ending, Link
from advantaged.client.methods import Method
from advantaged.client.waiting import Mailbox, Waits
from advantaged.model import AuthenticationError, UnavailableError
from advantaged.wire.protocol import MessageLimits

_MAX_UNACKNOWLEDGED_BYTES = 4 << 20
_MESSAGE_OVERHEAD_BYTES = 2048
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.02, 1.0
_MIN_PATIENCE_SECONDS = 10.0
_CONFIRM_SECONDS = 0.2  # Long enough for gRPC to have connected again.
_MAX_WAIT_SECONDS = 3600.0
_jitter = random.SystemRandom()  # Leaves the caller's seeded generator alone.


class Delivery:
    """A message is acknowledged when a server has taken it, and settled when its answer is in.

    A new link is sent `opening` and then every unsettled message. Responses from a link that was
    given up are dropped, so each answer is seen once.
    """

    def __init__(self, connection: Connection, method: Method, mailbox: Mailbox) -> None:
        connection.require_usable()
        self._connection = connection
        self._method = method
        self._mailbox = mailbox
        self._timeout = connection.settings.timeout
        self.opening: bytes | None = None
        self._link: Link | None = None
        self._unsettled: deque[bytes] = deque()
        self.unacknowledged: deque[int] = deque()
        self._unacknowledged_bytes = 0
        self._repeats = 0  # Coming acknowledgements that an earlier link gave already.
        self._attempts = 0
        self._heard_at = self._advanced_at = 0.0
        self._moved_on = False
        self._why, self._why_since = "no answer", 0.0
        self._needs_limits = False

    def ask_limits(self) -> Waits[MessageLimits]:
        """Before anything is sent, open a new link and wait for its server's limits."""
        self._heard_at = self._advanced_at = time.monotonic()
        self._needs_limits = True
        self._connect(None)
        while self._needs_limits:
            yield from self.receive()
        assert self._connection.limits is not None
        return self._connection.limits

    def is_full(self) -> bool:
        return self._unacknowledged_bytes > _MAX_UNACKNOWLEDGED_BYTES

    def is_stale(self) -> bool:
        """Whether the link wants to be drained, so that it can be replaced."""
        return bool(self.unacknowledged and self._link and self._link.is_stale())

    def send(self, message: bytes) -> None:
        if not self.unacknowledged:
            self._begin()
        self._unsettled.append(message)
        self._transmit(message)

    def acknowledge(self) -> None:
        self._unacknowledged_bytes -= self.unacknowledged.popleft()
        if self._repeats:
            self._repeats -= 1
        else:
            self._advanced_at, self._attempts, self._moved_on = self._heard_at, 0, False

    def settle(self, count: int) -> None:
        for _ in range(count):
            self._unsettled.popleft()

    def receive(self) -> Waits[bytes | None]:
        """Wait for one event, and return it if it is a response."""
        event = self._mailbox.poll() or (yield self._act_on_silence())
        return self._handle(*event) if event else None

    def poll(self) -> bytes | None:
        """The next response that has arrived."""
        while event := self._mailbox.poll():
            if (response := self._handle(*event)) is not None:
                return response
        self._act_on_silence()
        return None

    def close(self) -> None:
        link, self._link = self._link, None
        if link is None:
            return
        if self._unsettled or self._is_waiting():
            link.cancel()
        elif self._method.independent:
            self._connection.keep_idle(link)
        else:
            link.finish()

    def _is_waiting(self) -> bool:
        return bool(self.unacknowledged) or self._needs_limits

    def _begin(self) -> None:
        """Start the clock, on a link that is fit for use."""
        self._heard_at = self._advanced_at = time.monotonic()
        if self._link and self._link.is_stale():
            self.close()
        if self._link is None and self._method.independent:
            self._link = self._connection.take_idle(self._mailbox)
        if self._link is None:
            self._connect(None)

    def _connect(self, retry_delay: float | None) -> None:
        self._connection.require_usable()
        self._link = Link(self._connection, self._method, self._mailbox, retry_delay)
        new = len(self.unacknowledged) - self._repeats
        self.unacknowledged.clear()
        self._unacknowledged_bytes = 0
        for message in (*filter(None, [self.opening]), *self._unsettled):
            self._transmit(message)
        self._repeats = max(len(self.unacknowledged) - new, 0)

    def _transmit(self, message: bytes) -> None:
        assert self._link is not None
        self._link.send(message)
        self.unacknowledged.append(len(message) + _MESSAGE_OVERHEAD_BYTES)
        self._unacknowledged_bytes += self.unacknowledged[-1]

    def _handle(self, sender: object, content: bytes | MessageLimits | Ending) -> bytes | None:
        if sender is not self._link:
            return None
        if isinstance(content, bytes):
            self._heard_at = time.monotonic()
            return content
        if isinstance(content, Ending):
            self._link = None
            if self._is_waiting():
                self._try_again(content)
        else:
            self._needs_limits = False
        return None

    def _try_again(self, ending: Ending) -> None:
        if ending.final:
            raise ending.final
        if ending.why != self._why:
            self._why, self._why_since = ending.why, ending.at
        # One hang-up may be a server that stops. A lasting one on first contact is a refusal.
        lasting = ending.at - self._why_since > _CONFIRM_SECONDS
        if ending.why == HUNG_UP_AFTER_TLS and lasting and self._connection.limits is None:
            raise AuthenticationError(f"{self._connection.settings.target}: {ending.why}")
        # Nothing was tried while the caller was away, so that time is not the server's.
        now = time.monotonic()
        self._heard_at = self._advanced_at = min(now, self._advanced_at + now - ending.at)
        self._require_in_time(now - self._heard_at)
        ceiling = min(_FIRST_BACKOFF_SECONDS * 2 ** min(self._attempts, 16), _MAX_BACKOFF_SECONDS)
        self._attempts += 1
        self._connect(_jitter.uniform(ceiling / 2, ceiling))

    def _require_in_time(self, silence: float) -> None:
        if silence >= self._timeout:
            target = self._connection.settings.target
            raise UnavailableError(f"{target} gave no answer for {self._timeout:g} s: {self._why}")

    def _act_on_silence(self) -> float:
        """Give up or move on if it is time to, and say how many seconds are left until it is."""
        if not self._is_waiting():
            return _MAX_WAIT_SECONDS
        silence = time.monotonic() - self._heard_at
        self._require_in_time(silence)
        # Pings miss a server whose event loop is stuck. Once, try whether another replica is not.
        patience = max(_MIN_PATIENCE_SECONDS, min(self._timeout, _MAX_WAIT_SECONDS) / 3)
        if silence >= patience and self._link and not self._moved_on:
            self._link.cancel()
            self._connect(0.0)
            self._moved_on = True
        due = self._timeout if self._moved_on else min(patience, self._timeout)
        return min(due - silence, _MAX_WAIT_SECONDS)
