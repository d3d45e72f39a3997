"""What to send, send again and hand over, decided from events alone: no server and no clock."""

import math

import pytest

from advantaged.client import (
    AdvantagedError,
    InvalidRolloutError,
    ServerTooOldError,
    TooLargeError,
    UnavailableError,
)
from advantaged.client.calls import Call, Calls
from advantaged.client.chunks import Chunk, Flush, Reply
from advantaged.client.continuing import Continuing, Entry
from advantaged.client.conversation import LeaveStream
from advantaged.client.patience import Patience
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.protocol import MessageLimits

LIMITS = MessageLimits(1 << 22, 1 << 22, 1 << 26)
OLD = LIMITS._replace(revision=1)
LARGE = 1 << 20


class Named(Call):
    """A call that is its own job. Its requests are its name and a number, such as b"a0"."""

    def __init__(self, name, pieces=1, nbytes=100, revision=1):
        self.name, self.pieces, self.nbytes, self.revision = name, pieces, nbytes, revision
        self.taken, self.wakes = [], 0
        super().__init__(self)

    def split(self, limits):
        self.taken, self.split_for = [], limits.request_steps
        return self.pieces

    def request(self, number, limits):
        if limits.revision < self.revision:
            raise ServerTooOldError(self.name)
        if limits.request_steps < self.split_for:
            raise TooLargeError("trajectory", "is too long")
        return f"{self.name}{number}".encode()

    def take(self, number, response):
        if response == b"bad":
            raise InvalidRolloutError("rewards", "is bad")
        self.taken.append((number, response))

    def wake(self):
        self.wakes += 1


def opened(*waiting, limits=LIMITS, **options):
    calls = Calls(**options)
    for call in waiting:
        calls.add(call, 0)
    calls.opened(limits, last_try=False)
    return calls


def written(conversation):
    return [message for messages in iter(conversation.next_messages, []) for message in messages]


def shared(*requests):
    return pb.ComputeStreamRequest(requests=requests).SerializeToString()


def test_small_calls_share_a_message_and_a_bad_one_fails_alone():
    a, b, c = map(Named, "abc")
    calls = opened(a, b, c)
    assert written(calls) == [shared(b"a0", b"b0", b"c0")]
    calls.received(pb.ComputeStreamResponse(responses=[b"A", b"bad", b"C"]).SerializeToString())
    assert (a.taken, a.error, c.taken, c.error) == ([(0, b"A")], None, [(0, b"C")], None)
    assert isinstance(b.error, InvalidRolloutError)
    assert [call.wakes for call in (a, b, c)] == [1, 1, 1]
    assert not calls.waiting


@pytest.mark.parametrize("limits", [OLD, LIMITS._replace(message_bytes=5)])
def test_calls_go_one_by_one_where_they_cannot_share(limits):
    assert written(opened(*map(Named, "ab"), limits=limits)) == [b"a0", b"b0"]


def test_calls_take_turns():
    calls = opened(Named("a", 3, LARGE), Named("b", 1, LARGE))
    assert written(calls) == [b"a0", b"b0", b"a1", b"a2"]


def test_a_new_stream_gets_only_what_is_unanswered_and_still_wanted():
    a, gone = Named("a", 3, LARGE), Named("g", 2, LARGE)
    calls = opened(a, gone)
    written(calls)
    calls.received(b"first")
    gone.abandon()
    calls.ended(None)
    calls.opened(LIMITS, last_try=False)
    assert written(calls) == [b"a1", b"a2"]
    calls.received(b"second")
    calls.received(b"third")
    assert a.taken == [(0, b"first"), (1, b"second"), (2, b"third")]
    assert (a.wakes, gone.wakes) == (1, 0)


def test_a_job_is_split_again_for_a_server_with_lower_limits():
    a = Named("a", 2, LARGE)
    calls = opened(a)
    written(calls)
    calls.received(b"first")
    calls.ended(None)
    calls.opened(LIMITS._replace(request_steps=10), last_try=False)
    assert written(calls) == [b"a0", b"a1"]
    assert (a.split_for, a.error) == (10, None)


def test_a_refused_stream_fails_only_the_call_at_fault():
    a, b, c = map(Named, "abc")
    calls, refusal = opened(a, b, c), AdvantagedError("INTERNAL")
    written(calls)
    calls.ended(refusal)
    calls.opened(LIMITS, last_try=False)
    assert calls.next_messages() == [b"a0"]
    calls.received(b"A")
    assert calls.next_messages() == [b"b0"]
    calls.ended(refusal)
    assert (a.error, b.error, c.live) == (None, refusal, True)


def test_each_call_has_the_whole_timeout():
    early, late, calls = Named("a"), Named("b"), Calls()
    calls.add(early, 1)
    calls.add(late, 20)
    calls.overdue(2, UnavailableError())
    assert isinstance(early.error, UnavailableError) and late.live


def test_a_call_that_is_too_new_moves_on_alone_and_fails_on_the_last_try():
    new, moved = Named("n", revision=2), []
    assert written(opened(new, Named("a"), limits=OLD, pass_on=moved.append)) == [b"a0"]
    seeking = opened(*moved, limits=OLD)
    with pytest.raises(ServerTooOldError):
        seeking.next_messages()
    seeking.ended(None)
    assert new.live
    seeking.opened(OLD, last_try=True)
    assert written(seeking) == []
    assert isinstance(new.error, ServerTooOldError)


class Text(Chunk):
    def __init__(self, text):
        self.text, self.nbytes = text, LARGE

    def request(self, limits):
        if self.text == b"huge":
            raise TooLargeError("message", "is huge")
        return self.text

    def locate(self, error):
        return error


class Plain:
    """In place of `Chunks`: a response is a `Reply` already."""

    def start_request(self, resume, limits):
        return b"start" + resume

    def read(self, response):
        return response


def pushed(*items):
    rollout = Continuing(Plain())
    for end, item in enumerate(items, 1):
        rollout.add(Entry(Text(item) if isinstance(item, bytes) else item, end), 0)
    rollout.opened(OLD, last_try=False)
    return rollout


def reply(*estimates, acknowledged=0, resume=b"", error=None):
    return Reply([*estimates], acknowledged, resume, error)


def ready(rollout):
    return [(chunk.text, estimate) for chunk, estimate in rollout.ready]


def test_a_rollout_resumes_after_the_last_results_that_were_acknowledged():
    rollout = pushed(b"a", b"b", b"c", b"d")
    assert written(rollout) == [b"start", b"a", b"b", b"c", b"d"]
    assert rollout.received(reply("A", acknowledged=4, resume=b"1"))
    rollout.received(reply("B", resume=b"2"))  # The rest of this release is lost.
    rollout.ended(None)
    rollout.opened(OLD, last_try=False)
    assert written(rollout) == [b"start1", b"b", b"c", b"d"]
    assert not rollout.received(reply(acknowledged=3))
    assert rollout.received(reply("B again", "C", acknowledged=1, resume=b"3"))
    assert ready(rollout) == [(b"a", "A"), (b"b", "B again"), (b"c", "C")]
    assert not rollout.waiting


def test_a_flush_without_its_bootstrap_is_dropped_and_the_chunks_stay():
    rollout = pushed(b"a", b"b", Flush(b"flush"))
    written(rollout)
    missing = InvalidRolloutError("last_values", "is missing")
    with pytest.raises(LeaveStream):
        rollout.received(reply("A", resume=b"1", error=missing))
    rollout.ended(None)
    assert (ready(rollout), rollout.refused_flush) == ([(b"a", "A")], missing)
    rollout.add(Entry(Flush(b"better"), 4), 0)
    rollout.opened(OLD, last_try=False)
    assert written(rollout) == [b"start1", b"b", b"better"]


def test_a_chunk_that_cannot_be_sent_fails_after_those_before_it_are_answered():
    rollout = pushed(b"a", b"huge", b"c")
    assert written(rollout) == [b"start", b"a"]
    assert rollout.failure is None
    with pytest.raises(LeaveStream):
        rollout.received(reply("A", acknowledged=2))
    assert (ready(rollout), rollout.failure.position) == ([(b"a", "A")], 1)


def seconds_until(patience, condition, each_tick=lambda: None):
    began = patience.now
    while not condition() and patience.now < began + 500:
        patience.tick()
        each_tick()
    return patience.now - began


def test_streams_that_answer_and_then_break_at_the_same_point_run_out_of_time():
    patience = Patience(30)

    def try_again():
        patience.opening()
        patience.heard()
        assert 0.01 <= patience.broke() <= 1

    assert 30 <= seconds_until(patience, patience.overdue_since, try_again) <= 32


def test_a_slow_request_may_have_as_slow_an_answer():
    patience = Patience(30)
    assert seconds_until(patience, patience.overdue_since, patience.heard) == 500
    patience = Patience(30)
    seconds_until(patience, lambda: patience.now >= 40, patience.heard)
    assert seconds_until(patience, patience.overdue_since) == 70.5


def test_each_move_from_a_silent_stream_waits_twice_as_long():
    patience, waits = Patience(math.inf), []
    for _ in range(3):
        patience.opening()
        waits.append(seconds_until(patience, lambda: patience.should_move(bulky=False)))
    assert waits == [10.5, 20.5, 40.5]
