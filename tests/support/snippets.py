"""The Python blocks of the README and the docs, as programs."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCUMENTED_ADDRESS = "localhost:50051"

_BLOCK = re.compile(r"^( *)```python\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
_PEER_IMPORT = re.compile(
    r"^\s*(?:import|from) (?:torch|torchrl|tensordict|gymnasium|stable_baselines3|jax|rlax|rlox"
    r"|matplotlib|trl|verl|advantaged\.client\.(?:sb3|torchrl))\b",
    re.MULTILINE,
)


def blocks(page):
    """Each block, behind enough blank lines that a traceback gives the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])
        for match in _BLOCK.finditer(text)
    ]


def needs_peers(page):
    return any(_PEER_IMPORT.search(block) for block in blocks(page))


def pages(*, with_peers):
    """The pages with Python blocks that do, or do not, import a peer library."""
    found = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    return [page for page in found if blocks(page) and needs_peers(page) == with_peers]


def run_page(page, address):
    """Run the blocks in order, in one namespace, against the server at `address`."""
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block.replace(DOCUMENTED_ADDRESS, address), str(page), "exec"), namespace)
