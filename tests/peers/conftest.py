import os

import numpy as np
import pytest

# verl imports Hugging Face's libraries, which read these at that moment.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

_DIFFERENCES = pytest.StashKey[dict]()
_TOLERANCES = {"float32": 1e-5, "float64": 1e-12}


@pytest.fixture
def assert_agrees(request):
    """Compare with a peer's array, relative to its largest magnitude, and note the difference."""
    largest = request.config.stash.setdefault(_DIFFERENCES, {})

    def compare(ours, theirs, tolerance=None):
        theirs = np.asarray(theirs)
        assert ours.shape == theirs.shape
        difference = np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1)
        assert difference <= (tolerance or _TOLERANCES[ours.dtype.name])
        key = f"{request.path.name}::{request.node.originalname} {ours.dtype}"
        largest[key] = max(largest.get(key, 0), difference)

    return compare


def pytest_terminal_summary(terminalreporter, config):
    if largest := config.stash.get(_DIFFERENCES, None):
        terminalreporter.section("largest difference from the peer / largest magnitude")
        for key, difference in sorted(largest.items()):
            terminalreporter.line(f"{difference:.1e}  {key}")
