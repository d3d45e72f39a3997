"""A stream that is driven by hand, one message at a time."""

import queue

from advantaged.client import GAE
from advantaged.v1 import advantage_pb2 as pb
from tests.support import raw
from tests.support.problems import plain_rollout


def request_bytes(length, width):
    return raw.request(plain_rollout(length, width), GAE()).SerializeToString()


def parts(request, size):
    for start in range(0, len(request), size):
        yield part(len(request), request[start : start + size])


def part(whole_size, data):
    message = pb.ComputeStreamRequest(part=pb.Part(request_bytes=whole_size, data=data))
    return message.SerializeToString()


class Stream:
    """It reads a response only in `receive`."""

    def __init__(self, channel, method="ComputeStream", token=None, headers=()):
        self._channel, self._messages = channel, queue.SimpleQueue()
        self._response = getattr(pb, f"{method}Response")
        start = channel.stream_stream(f"/advantaged.v1.AdvantageService/{method}")
        headers = [*headers, ("authorization", f"Bearer {token}")] if token else headers
        self.call = start(iter(self._messages.get, None), metadata=headers, timeout=120)
        self.call.add_done_callback(lambda _, messages=self._messages: messages.put(None))

    def send(self, *messages):
        for message in messages:
            self._messages.put(message)

    def receive(self):
        return self._response.FromString(next(self.call))

    def is_served(self):
        self.send(request_bytes(16, 4))
        return self.receive().result.moments.count == 64

    def end(self):
        """The call, once the server has ended it."""
        self.call.code()
        return self.call

    def close(self):
        self.send(None)
        return self.end()

    def cancel(self):
        self.call.cancel()


def open_stream(channel, token=None):
    """A stream that has been answered once and stays open."""
    stream = Stream(channel, token=token)
    assert stream.is_served()
    return stream
