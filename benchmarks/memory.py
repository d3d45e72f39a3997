"""The client's peak memory on large batches, each in a fresh process."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from advantaged.client import GAE, Client, Rollout
from benchmarks.timing import table, times
from benchmarks.workloads import Shape, default, label, responses


def _status_bytes(name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _measure(address: str, shape: Shape, tokens: bool) -> list[str]:
    with Client(address) as client:
        client.compute(default((8, 8)), GAE())
        given = responses(shape, tool_output=True) if tokens else default(shape)
        Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
        before = _status_bytes("VmRSS")
        rollout = Rollout.from_responses(**given) if tokens else given
        result = client.compute(rollout, GAE(), normalize=True)
        growth = _status_bytes("VmHWM") - before
    inputs = given.values() if tokens else (given.rewards, given.values, given.terminated)
    bytes_in = sum(array.nbytes for array in inputs)
    arrays = bytes_in + result.advantages.nbytes + result.returns.nbytes + result.mask.nbytes
    name = label(shape) + (", tokens" if tokens else "")
    return [
        name,
        f"{arrays >> 20}",
        f"{bytes_in + growth >> 20}",
        times((bytes_in + growth) / arrays),
    ]


def client_memory(address: str) -> None:
    cases = ((8192, 256), False), ((2048, 10_000), False), ((131_072, 256), True)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        rows = [pool.submit(_measure, address, *case).result() for case in cases]
    table(
        "Client memory with normalize, MiB", ["T × N", "Arrays in and out", "Peak", "Ratio"], rows
    )
