"""The services that ours is timed against. Run as a module, it serves one and prints its port."""

import asyncio
import queue
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from advantaged.model import Rollout
from advantaged.wire.allocator import reuse_large_buffers
from benchmarks.workloads import GAMMA, LAM

_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
_METHOD = "/rival/Call"
_ECHO_STEPS = 65536


def _floats_message() -> type:
    file = descriptor_pb2.FileDescriptorProto(name="textbook.proto", syntax="proto3")
    fields = file.message_type.add(name="Floats").field
    names = ("rewards", "values", "dones", "last_values", "advantages", "returns")
    for number, name in enumerate(names, 1):
        fields.add(name=name, number=number, type="TYPE_FLOAT", label="LABEL_REPEATED")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Floats"))


Floats = _floats_message()


def plain_call(channel: grpc.Channel, rollout: Rollout) -> Callable[[], np.ndarray]:
    stub, shape = channel.unary_unary(_METHOD), rollout.rewards.shape
    parts = (
        np.int32(shape),
        rollout.rewards,
        rollout.values,
        rollout.last_values,
        rollout.terminated,
    )
    return lambda: np.frombuffer(stub(b"".join(parts)), np.float32).reshape(2, *shape)


def _plain(request: bytes, _: object) -> bytes:
    from benchmarks.peers import rlax_gae

    length, width = np.frombuffer(request, np.int32, 2).tolist()
    numbers = np.frombuffer(request, np.float32, (2 * length + 1) * width, 8).reshape(-1, width)
    ended = np.frombuffer(request, bool, offset=8 + numbers.nbytes).reshape(length, width)
    return b"".join(map(np.asarray, rlax_gae(numbers[:length], ended, numbers[length:])))


def textbook_call(channel: grpc.Channel, rollout: Rollout) -> Callable[[], np.ndarray]:
    stub = channel.unary_unary(_METHOD, Floats.SerializeToString, Floats.FromString)

    def run() -> np.ndarray:
        request = Floats(
            rewards=rollout.rewards.ravel().tolist(),
            values=rollout.values.ravel().tolist(),
            dones=rollout.terminated.astype(np.float32).ravel().tolist(),
            last_values=rollout.last_values.tolist(),
        )
        reply = stub(request)
        return np.float32([reply.advantages, reply.returns]).reshape(2, *rollout.rewards.shape)

    return run


def _textbook(data: bytes, _: object) -> bytes:
    request = Floats.FromString(data)
    after, running = np.float32(request.last_values), 0
    rewards, values, dones = (
        np.float32(x).reshape(-1, len(after))
        for x in (request.rewards, request.values, request.dones)
    )
    advantages = np.empty_like(rewards)
    for t in reversed(range(len(rewards))):
        discount = GAMMA * (1 - dones[t])
        running = rewards[t] + discount * after - values[t] + discount * LAM * running
        advantages[t], after = running, values[t]
    returns = (advantages + values).ravel().tolist()
    return Floats(advantages=advantages.ravel().tolist(), returns=returns).SerializeToString()


def echo_call(channel: grpc.Channel, rollout: Rollout) -> Callable[[], list]:
    outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    replies = channel.stream_stream(_METHOD)(iter(outbox.get, None))
    steps = rollout.rewards.size
    pieces = [b"x" * 9 * min(_ECHO_STEPS, steps - at) for at in range(0, steps, _ECHO_STEPS)]

    def run() -> list:
        for piece in pieces:
            outbox.put(piece)
        return [len(next(replies)) for _ in pieces]

    return run


async def _serve_echo() -> None:
    async def echo(_: object, context: grpc.aio.ServicerContext) -> None:
        while (message := await context.read()) is not grpc.aio.EOF:
            await context.write(message[: len(message) // 9 * 4])

    server = grpc.aio.server(options=_OPTIONS)
    _listen(server, grpc.stream_stream_rpc_method_handler(echo))
    await server.start()
    await asyncio.to_thread(sys.stdin.read)


def _listen(server: grpc.Server | grpc.aio.Server, handler: grpc.RpcMethodHandler) -> None:
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("rival", {"Call": handler})]
    )
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)


def _serve(kind: str) -> None:
    if kind != "textbook":
        reuse_large_buffers()  # As our server does.
    if kind == "echo":
        import uvloop

        uvloop.run(_serve_echo())
    else:
        server = grpc.server(ThreadPoolExecutor(8), options=_OPTIONS)
        _listen(
            server, grpc.unary_unary_rpc_method_handler(_textbook if kind == "textbook" else _plain)
        )
        server.start()
        sys.stdin.read()


CALLS = {"plain": plain_call, "textbook": textbook_call, "echo": echo_call}


def channel_to(address: str) -> grpc.Channel:
    channel = grpc.insecure_channel(address, _OPTIONS)
    grpc.channel_ready_future(channel).result(60)
    return channel


@contextmanager
def rival(kind: str) -> Iterator[str]:
    """The address of a rival in a process of its own."""
    command = [sys.executable, "-m", "benchmarks.rivals", kind]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield f"127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


if __name__ == "__main__":
    _serve(sys.argv[1])
