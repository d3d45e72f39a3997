"""Requests in parts, and clients that are idle, slow or stalled beside others."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from advantaged.client import GAE, Client
from advantaged.server.admission import Admission, Call, Refusal
from advantaged.server.runs.names import Caller
from advantaged.server.settings import Limits
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.parts import in_parts
from advantaged.wire.protocol import MessageLimits
from tests.support.problems import plain_rollout
from tests.support.servers import MIB, Server, wait_until
from tests.support.streams import Stream, open_stream, part, parts, request_bytes

Code = grpc.StatusCode


def narrow_channel(server):
    """One that takes in little of a response that is not being read."""
    options = [
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.http2.bdp_probe", 0),
        ("grpc.max_receive_message_length", -1),
    ]
    return grpc.insecure_channel(server.address, options)


def stall(server, channel):
    """A stream that has not read a response of 2.25 MiB, for which it is charged twice that."""
    before = server.metric("advantaged_steps_total")
    stream = Stream(channel)
    stream.send(request_bytes(1024, 256))
    wait_until(lambda: server.metric("advantaged_steps_total") > before or stream.call.done())
    return stream


@pytest.mark.parametrize("size", [1, 100, 10_000])
def test_parts_are_answered_as_their_whole_is(server, size):
    request, stream = request_bytes(16, 4), Stream(server.channel())
    stream.send(request, *parts(request, size), request)
    assert stream.receive() == stream.receive() == stream.receive()
    assert stream.close().code() == Code.OK


@pytest.mark.parametrize("size", [16_384, 16_385, 100_000])
def test_no_part_is_over_the_message_limit(size):
    request = bytes(n % 251 for n in range(size))
    messages = list(in_parts(request, MessageLimits(16_384, 1, MIB)))
    assert max(map(len, messages)) <= 16_384
    if messages != [request]:
        cuts = [pb.ContinueRolloutRequest.FromString(message).part for message in messages]
        assert b"".join(cut.data for cut in cuts) == request
        assert {cut.request_bytes for cut in cuts} == {size}


def test_the_client_sends_a_long_trajectory_and_a_long_chunk_in_parts(client):
    rollout = plain_rollout(1_000_000, 1, ends=0)
    whole = client.compute(rollout, GAE())
    with client.stream(GAE(), batch_shape=(1,)) as stream:
        results = [*stream.push(rollout), *stream.flush()]
    assert whole.moments.count == sum(result.moments.count for result in results) == 1_000_000


@pytest.mark.parametrize("method", ["ComputeStream", "ContinueRollout"])
@pytest.mark.parametrize(
    ("messages", "code", "text"),
    [
        ([part(64 * MIB + 1, b"a")], Code.RESOURCE_EXHAUSTED, "max_request_bytes"),
        ([part(3, b"ab"), part(3, b"cd")], Code.INVALID_ARGUMENT, "goes past"),
        ([part(3, b"ab"), part(4, b"c")], Code.INVALID_ARGUMENT, "2 of a request's 3 bytes"),
        ([part(3, b"ab"), request_bytes(1, 1)], Code.INVALID_ARGUMENT, "part"),
        ([part(3, b"ab"), None], Code.INVALID_ARGUMENT, "2 of a request's 3 bytes"),
        ([part(3, b"ab")[:-1]], Code.INVALID_ARGUMENT, "not a valid Part"),
    ],
    ids=["too large", "too long", "sizes differ", "interrupted", "closed", "cut"],
)
def test_bad_parts_end_the_call(server, method, messages, code, text):
    stream = Stream(server.channel(), method)
    stream.send(*messages)
    assert stream.end().code() == code
    assert text in stream.call.details()


def test_requests_that_fit_one_at_a_time_all_get_through():
    rollout = plain_rollout(200_000, 1, ends=0)
    with Server("--max-message-bytes=64KiB", "--max-buffer-bytes=6MiB") as server:

        def act(_):
            with Client(server.address) as client:
                return client.compute(rollout, GAE()).moments.count

        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(act, range(6))) == [200_000] * 6


def test_a_client_that_stops_between_parts_loses_its_place_to_others():
    with Server("--max-buffer-bytes=64MiB") as server, Client(server.address) as client:
        idle = Stream(server.channel())
        idle.send(part(60 * MIB, b"a"))
        wait_until(lambda: server.metric("advantaged_buffered_bytes") > 60 * MIB)
        assert client.compute(plain_rollout(1_000_000, 1, ends=0), GAE()).moments.count == 1_000_000
        assert idle.end().code() == Code.UNAVAILABLE
        assert "too slowly" in idle.call.details()


@pytest.mark.parametrize("unix", [False, True], ids=["TCP", "Unix socket"])
def test_slow_readers_take_nothing_from_others_and_are_not_cut(unix, tmp_path):
    flags = ["--unix-socket", tmp_path / "s"] if unix else []
    with Server("--max-buffer-bytes=20MiB", *flags) as server, narrow_channel(server) as channel:
        healthy = open_stream(channel)
        stalled = [stall(server, channel) for _ in range(3)]
        wait_until(lambda: server.metric("advantaged_buffered_bytes") > 13 * MIB)
        with Client(server.address) as client:
            until = time.monotonic() + 6  # Past the time at which they count as stalled.
            while time.monotonic() < until:
                assert (
                    client.compute(plain_rollout(600_000, 1, ends=0), GAE()).moments.count
                    == 600_000
                )
        assert healthy.is_served()
        assert [stream.receive().result.moments.count for stream in stalled] == [1024 * 256] * 3


@pytest.mark.parametrize("unix", [False, True], ids=["TCP", "Unix socket"])
def test_stalled_readers_that_outgrow_their_allowance_are_cleared(unix, tmp_path):
    flags = ["--unix-socket", tmp_path / "s"] if unix else []
    with Server("--max-buffer-bytes=16MiB", *flags) as server, Client(server.address) as client:
        stalled = []
        while len(stalled) < 4:
            if not (stream := stall(server, narrow_channel(server))).call.done():
                stalled.append(stream)
        assert client.compute(plain_rollout(1_000_000, 1, ends=0), GAE()).moments.count == 1_000_000
        assert server.metric("advantaged_errors_total", reason="stalled") >= 3
        wait_until(lambda: server.metric("advantaged_buffered_bytes") == 0)
        assert server.stop() == 0
        assert "Traceback" not in server.log()


def test_a_response_that_is_many_times_its_request_is_admitted_too():
    rewards = pb.Tensor(dtype=pb.DTYPE_UINT8, shape=[1_000_000], data=bytes(1_000_000))
    rollout = pb.Rollout(rewards=rewards, last_values=pb.Tensor(numbers=[0]))
    request = pb.ComputeStreamRequest(rollout=rollout, estimator={"monte_carlo": {}})
    with Server("--max-buffer-bytes=20MiB") as server, narrow_channel(server) as channel:
        streams = [Stream(channel) for _ in range(8)]
        for stream in streams:
            stream.send(request.SerializeToString())
        wait_until(lambda: sum(stream.call.done() for stream in streams) >= 6)
        assert server.metric("advantaged_buffered_bytes") <= 40 * MIB


def test_ordinary_batches_keep_their_share_when_slow_calls_go_ahead_again():
    async def scene():
        admission = Admission(Limits(max_buffer_bytes=64 * MIB))
        first, second, small = (Call("peer", Caller(), "") for _ in range(3))
        for large in (first, second):
            admission.enter(large)
            admission.charge(large, 50 * MIB)
            large.waiting_since = time.monotonic() - 10
            admission.review()
        first.waiting_since = second.waiting_since = None
        admission.review()
        admission.charge(small, 5 * MIB)
        with pytest.raises(Refusal, match="busy"):
            admission.charge(Call("peer", Caller(), ""), 5 * MIB)

    asyncio.run(scene())
