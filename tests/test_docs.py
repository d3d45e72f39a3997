"""The docs' snippets run. Pages that import a peer library are run from tests/peers."""

import pytest

from tests.support.snippets import needs_peers, pages, run_page


@pytest.mark.parametrize("page", pages(with_peers=False), ids=lambda page: page.name)
def test_page_runs(page, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, server.address)


def test_a_wrong_snippet_fails_at_its_line_of_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        '```python\ntarget = "localhost:50051"\n```\n'
        "```sh\nnot python\n```\n"
        "- An item:\n  ```python\n  raise LookupError(target)\n  ```\n"
    )
    with pytest.raises(LookupError, match="the-server") as caught:
        run_page(page, "the-server")
    assert (caught.traceback[-1].path, caught.traceback[-1].lineno + 1) == (page, 9)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("import gymnasium as gym", True),
        ("from advantaged.client.sb3 import RemoteRolloutBuffer", True),
        ("import numpy as np  # or import torch", False),
    ],
)
def test_a_page_needs_peers_if_it_imports_one(tmp_path, line, expected):
    page = tmp_path / "page.md"
    page.write_text(f"```python\n{line}\n```\n")
    assert needs_peers(page) == expected
