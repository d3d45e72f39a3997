"""The package as users install it, in new environments outside the checkout."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]
ACTOR = """
import json, sys
import google.protobuf, numpy as np
import advantaged.client
from advantaged.client import GAE, Client, InvalidRolloutError, Rollout

assert advantaged.client.__file__.startswith(sys.prefix)
gae = GAE(gamma=0.5, lam=1)
rewards = np.float32([1, 2, 4])
rollout = Rollout(rewards=rewards, values=0 * rewards, terminated=[False, False, True])
with Client(sys.argv[1]) as client, client.stream(gae, batch_shape=()) as stream:
    results = [client.compute(rollout, gae), *client.pipeline([rollout], gae)]
    results += client.compute_episodes([rollout], gae) + stream.push(rollout) + stream.flush()
    try:
        client.compute(Rollout(rewards=[1, np.nan], values=[0, 0], last_values=0), gae)
    except InvalidRolloutError as error:
        refusal = [error.field, *error.index]
advantages = [result.advantages.tolist() for result in results]
print(json.dumps([google.protobuf.__version__, np.__version__, advantages, refusal]))
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(directory, *requirements):
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=directory)
    run(*UV, "pip", "install", "--python=env/bin/python", *requirements, cwd=directory)


def require_demo(directory):
    output = run("env/bin/advantaged", "demo", cwd=directory)
    assert "steps/s" in output
    assert "p99" in output


def require_client(directory, server):
    """The versions of protobuf and NumPy with which it worked."""
    output = run("env/bin/python", "-c", ACTOR, server.address, cwd=directory)
    protobuf, numpy, advantages, refusal = json.loads(output)
    assert advantages == [[3, 4, 4]] * 4
    assert refusal == ["rewards", 1]
    return protobuf, numpy


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run(*UV, "build", "--wheel", f"--python={sys.executable}", "-o", directory, cwd=ROOT)
    return next(directory.glob("*.whl"))


def test_a_wheel_works_with_the_newest_dependencies(wheel, server, tmp_path):
    install(tmp_path, wheel)
    require_demo(tmp_path)
    protobuf, numpy = require_client(tmp_path, server)
    assert int(protobuf.split(".")[0]) >= 7
    assert int(numpy.split(".")[0]) >= 2


def test_a_wheel_works_with_the_oldest_dependencies_that_it_allows(wheel, server, tmp_path):
    ranges = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    install(tmp_path, wheel, *(requirement.replace(">=", "==") for requirement in ranges))
    protobuf, numpy = require_client(tmp_path, server)
    assert protobuf.startswith("5.")
    assert numpy.startswith("1.26.")
    require_demo(tmp_path)


def test_pip_installs_the_last_commit_from_a_git_url(tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", "--no-compile", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    require_demo(tmp_path)
