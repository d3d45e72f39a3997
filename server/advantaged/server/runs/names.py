"""Who is calling, in text that is short and safe for a label, a log line or a terminal."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

from advantaged.wire.protocol import ACTOR_HEADER, RUN_HEADER

MAX_NAME_BYTES = 96
OTHER = "(other)"
"""Stands for the runs, or the actors, that there is no room for."""
UNNAMED = "(unnamed)"


class Caller(NamedTuple):
    """The names as they were sent. They are decoded only when they are shown."""

    run: str = ""
    actor: str = ""

    @classmethod
    def of(cls, headers: Mapping[str, str | bytes]) -> "Caller":
        return cls(str(headers.get(RUN_HEADER, "")), str(headers.get(ACTOR_HEADER, "")))


def readable(sent: str) -> str:
    """Decoded, with escapes for what is not printable. Long names end in a hash, to stay apart."""
    # No byte takes more than three characters to send, so the rest would be cut anyway.
    head = sent[: 4 * MAX_NAME_BYTES]
    name = printable(unquote(head, errors="backslashreplace")).encode()
    if len(name) <= MAX_NAME_BYTES:
        return name.decode()
    digest = hashlib.blake2s(sent.encode(errors="backslashreplace"), digest_size=4).hexdigest()
    return f"{name[: MAX_NAME_BYTES - len(digest) - 1].decode(errors='ignore')}~{digest}"


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
