"""Clients that know only the schema: the Node.js example, and the grpcurl calls in the docs."""

import json
import re
import shlex
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

from advantaged import engine
from advantaged.client import GAE
from tests.support.problems import plain_rollout

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/node"
PAGE = (ROOT / "docs/protocol.md").read_text()
# A command ends with the line that names the server, and its output with the block.
CALLS = re.findall(r"^\$ (grpcurl .*?localhost:50051 \S+)\n(.*?)^```", PAGE, re.M | re.S)


def node(address, lines):
    command = ["node", "client.js", address]
    return subprocess.run(command, cwd=EXAMPLE, input=lines, capture_output=True, text=True)


def answers(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_node_client_gets_the_engines_numbers(server):
    # More rollouts than Node queues before it waits, and one that is over 4 MiB each way.
    shapes = [(1 + 3 * i, 1 + i % 5) for i in range(100)] + [(1024, 512)]
    rollouts = [plain_rollout(*shape, seed, ends=0.05) for seed, shape in enumerate(shapes)]
    fields = "rewards", "values", "last_values", "terminated"
    lines = [json.dumps({name: getattr(r, name).tolist() for name in fields}) for r in rollouts]
    results = answers(node(server.address, "\n".join(lines)))
    for rollout, result in zip(rollouts, results, strict=True):
        expected = engine.compute(rollout, GAE(gamma=0.99, lam=0.95))
        for name in ("advantages", "returns"):
            got = np.float32(result[name])
            np.testing.assert_allclose(got, getattr(expected, name), atol=1e-5, strict=True)


def test_the_node_clients_sample_goes_on_after_a_refused_rollout(server):
    first, refused, last = answers(node(server.address, (EXAMPLE / "rollouts.jsonl").read_text()))
    assert first["advantages"][-1] == pytest.approx(1 + 0.99 * 0.5 - 0.5)
    assert refused["error"]["field"] == "last_values"
    np.testing.assert_allclose(last["returns"], [[1, 0.99 * 0.95], [0, 1]], atol=1e-6)


def test_the_node_client_sends_time_limits_and_masks(server):
    fields = {"rewards": [1, 0, 2, 3], "values": [1, None, 2, 3], "last_values": 4}
    fields |= {"mask": [True, False, True, True], "truncated": [0, 0, 1, 0]}
    fields["final_values"] = [None, None, 5, None]
    [answer] = answers(node(server.address, json.dumps(fields)))
    third = 2 + 0.99 * 5 - 2
    expected = [0.99 * 2 + 0.99 * 0.95 * third, 0, third, 0.99 * 4]
    assert answer["advantages"] == pytest.approx(expected, abs=1e-5)


def test_the_node_client_can_say_what_becomes_of_a_masked_reward(server):
    fields = {"rewards": [1, 2], "values": [0, 0], "last_values": 0, "mask": [1, 0]}
    choices = {}, {"masked_rewards": "drop"}, {"masked_rewards": "carry"}
    lines = "\n".join(json.dumps(fields | choice) for choice in choices)
    refused, dropped, carried = answers(node(server.address, lines))
    assert "masked_rewards" in str(refused["error"])
    assert (dropped["returns"], carried["returns"]) == ([1, 0], [3, 0])


@pytest.mark.parametrize("field", ["rewards", "terminated"])
def test_the_node_client_does_not_take_null_for_zero(server, field):
    fields = {"rewards": [1, 0], "values": [0, 0], "last_values": 0, field: [1, None]}
    [answer] = answers(node(server.address, json.dumps(fields)))
    assert answer["error"]["field"] == field


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"rewards": [1], "terminate": [1]}', "terminate is not one of rewards"),
        ('{"rewards": [[1, 2], [3], [4, 5, 6]]}', "rewards[1] is not an array of 2"),
        ('{"rewards": [1, [2]]}', "rewards[1] is not a number"),
        ('{"rewards": [1, ""]}', "rewards[1] is not a number"),
        ('{"rewards": [1], "masked_rewards": "keep"}', "masked_rewards is neither"),
        ('{"rewards": [NaN]}', "JSON"),
    ],
)
def test_the_node_client_stops_at_a_line_that_it_cannot_read(server, line, message):
    good = '{"rewards": [1], "values": [0], "last_values": 0}'
    done = node(server.address, "\n".join([good, line, good]))
    assert done.returncode == 1
    assert done.stderr.startswith("line 2: ")
    assert message in done.stderr
    assert done.stdout == '{"advantages":[1],"returns":[1]}\n'


def test_the_node_client_fails_without_a_server():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        done = node(f"127.0.0.1:{silent.getsockname()[1]}", "")
    assert done.returncode == 1
    assert "UNAVAILABLE" in done.stderr


def messages_and_status(output):
    text, _, status = output.partition("ERROR:")
    messages = []
    while text := text.strip():
        message, end = json.JSONDecoder().raw_decode(text)
        messages.append(message)
        text = text[end:]
    return messages, "".join(status.split())


def test_every_grpcurl_call_on_the_page_was_found():
    assert len(CALLS) == PAGE.count("grpcurl -") > 0


@pytest.mark.parametrize(
    ("command", "shown"), CALLS, ids=[command.rpartition("/")[2] for command, _ in CALLS]
)
def test_a_grpcurl_call_prints_what_the_page_shows(server, command, shown):
    arguments = shlex.split(command.replace("localhost:50051", server.address))
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert messages_and_status(done.stdout + done.stderr) == messages_and_status(shown)
    assert (done.returncode != 0) == ("ERROR:" in shown)
