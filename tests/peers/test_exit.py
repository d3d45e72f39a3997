"""A pipeline's source runs on a thread, which must not be inside torch when Python exits."""

import subprocess
import sys

SCRIPT = """
import sys, torch
from advantaged.client import GAE, Client, Rollout

def rollouts(layer=torch.nn.Linear(512, 512)):
    while True:
        outputs = [layer(torch.randn(256, 512)) for _ in range(10)][-1]
        yield Rollout(rewards=outputs[:, 0], values=outputs[:, 1], last_values=0)

client, source = Client(sys.argv[1]), rollouts()
next(client.pipeline(source, GAE()))
left_open = client.pipeline(source, GAE())
print(next(left_open).moments.count)
"""


def test_a_source_can_be_used_again_and_left_running_at_exit(server):
    assert subprocess.check_output([sys.executable, "-c", SCRIPT, server.address]) == b"256\n"
