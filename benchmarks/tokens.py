"""Token batches: time beside verl's own functions, and the bytes that a call moves."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from advantaged import engine
from advantaged.client import GAE, GRPO, Client, Result, Rollout
from benchmarks.timing import ms, race, table, times
from benchmarks.workloads import LAM, responses

_TOKENS, _ROWS = 8192, 512
_FLOOR = "Writing two output arrays"


def _calls(compute: Callable[..., Result], batch: dict) -> dict[str, Callable[[], Result]]:
    """Each makes its rollout too, as a trainer must for every batch."""
    scored = {"mask": batch["mask"], "scores": batch["scores"], "groups": np.arange(_ROWS) // 8}
    return {
        "GRPO": lambda: compute(Rollout.from_responses(**scored), GRPO()),
        "GAE": lambda: compute(Rollout.from_responses(**batch), GAE(1, LAM)),
    }


def against_verl(client: Client) -> None:
    import torch
    from verl.trainer.ppo.core_algos import get_adv_estimator_fn

    batch = responses((_TOKENS, _ROWS), tool_output=True)
    valid, uid = batch["mask"], (np.arange(_ROWS) // 8).astype(str).astype(object)
    mask, values = torch.from_numpy(valid).long(), torch.from_numpy(batch["values"])
    rewards = torch.zeros(valid.shape)
    rewards[range(_ROWS), _TOKENS - 1 - valid[:, ::-1].argmax(axis=1)] = torch.tensor(
        batch["scores"]
    )

    def from_verl(estimator: GAE | GRPO, normalize: bool, **fields: object) -> Result:
        rollout = Rollout.from_responses(mask=mask, scores=rewards.sum(dim=-1), **fields)
        return client.compute(rollout, estimator, normalize=normalize)

    on_verls_tensors = {
        "GRPO": partial(from_verl, GRPO(), False, groups=uid),
        "GAE": partial(from_verl, GAE(1, LAM), True, values=values),  # verl's GAE always whitens.
    }
    verl = {
        "GRPO": {"grpo": (rewards, mask, uid), "grpo_vectorized": (rewards, mask, uid)},
        "GAE": {"gae": (rewards, values, mask, 1.0, LAM)},
    }
    rows = []
    for kind, functions in verl.items():
        calls = {
            _FLOOR: lambda: [np.full(valid.shape, 0.5, np.float32) for _ in range(2)],
            "Client.compute": _calls(client.compute, batch)[kind],
            "engine.compute": _calls(engine.compute, batch)[kind],
            "Client.compute on verl's tensors": on_verls_tensors[kind],
        }
        for name, arguments in functions.items():
            call = calls[f"verl's {name}"] = partial(get_adv_estimator_fn(name), *arguments)
            ours = on_verls_tensors[kind]().advantages
            np.testing.assert_allclose(call()[0] * mask, ours, atol=1e-4)
        seconds = race(calls)
        rows += [
            [f"{kind}: {name}", ms(s), times(s / seconds[_FLOOR])] for name, s in seconds.items()
        ]
    title = f"{_ROWS} responses of {_TOKENS:,} tokens, {valid.mean():.0%} valid"
    table(title, ["Call", "ms", "Over writing the outputs"], rows)


class _Relay:
    """Forwards connections to a local port, and counts what passes in both directions."""

    def __init__(self, port: int) -> None:
        self.sizes: list[int] = []
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def _accept(self, port: int) -> None:
        with suppress(OSError):
            while True:
                ends = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError), source:
            while data := source.recv(1 << 20):
                self.sizes.append(len(data))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def bytes_moved(port: int) -> None:
    batch, relay, rows = responses((_TOKENS, _ROWS), tool_output=True), _Relay(port), []
    with relay.listener, Client(f"127.0.0.1:{relay.listener.getsockname()[1]}") as client:
        for kind, call in _calls(client.compute, batch).items():
            call()  # Connecting is not counted.
            relay.sizes.clear()
            call()
            moved = sum(relay.sizes)
            rows.append([kind, f"{moved / _ROWS:,.0f}", f"{moved / batch['mask'].sum():.3g}"])
    title = f"Bytes moved for {_ROWS} responses of {_TOKENS:,} tokens, both ways, with HTTP/2's"
    table(title, ["Estimator", "A row", "A valid token"], rows)
