import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"

torch.set_num_threads(1)
# Hugging Face's libraries read these when they are imported.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture
def start_example(tmp_path):
    """Start an example as a user would, with `tmp_path` as its current folder."""
    started = []

    def start(name, *arguments):
        command = [sys.executable, EXAMPLES / f"{name}.py", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
