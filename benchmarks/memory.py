"""The client's peak memory on large batches, each in a fresh process."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from advantaged.client import GAE, Client
from benchmarks.timing import table, times
from benchmarks.workloads import default, label, responses


def _status_bytes(name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _measure(address: str, shape: tuple[int, int], masked: bool) -> list[str]:
    with Client(address) as client:
        client.compute(default((8, 8)), GAE())
        rollout = responses(shape, turns=True) if masked else default(shape)
        Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
        before = _status_bytes("VmRSS")
        result = client.compute(rollout, GAE(), normalize=True)
        growth = _status_bytes("VmHWM") - before
    inputs = rollout.rewards, rollout.values, rollout.terminated, rollout.mask
    bytes_in = sum(array.nbytes for array in inputs if array is not None)
    arrays = bytes_in + result.advantages.nbytes + result.returns.nbytes + result.mask.nbytes
    name = label(shape) + (", masked" if masked else "")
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
