"""The snippets of the pages that import a peer library run."""

import pytest

from tests.support.snippets import pages, run_page


@pytest.mark.parametrize("page", pages(with_peers=True), ids=lambda page: page.name)
def test_page_runs(page, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, server.address)
