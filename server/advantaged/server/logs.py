"""Logs that people or machines can read, and that clients cannot flood."""

import json
import logging
import time
from collections import defaultdict
from collections.abc import Hashable

from pythonjsonlogger.json import JsonFormatter

from advantaged.server.runs.names import Caller, printable, readable
from advantaged.server.settings import Settings

log = logging.getLogger("advantaged")

_WINDOW_SECONDS = 10.0
_CALLERS_PER_WINDOW = 100
_REPEATS_PER_WINDOW = 10


class Ration:
    """Each caller's first line in a window is let through, so a noisy one hides no other."""

    def __init__(self) -> None:
        self._ends_at = 0.0
        self._callers: set[Hashable] = set()
        self._repeats = 0
        self._left_out = 0

    def admit(self, caller: Hashable, now: float) -> str | None:
        """None if the line is to be left out; else what to add to it about those that were."""
        note = ""
        if now >= self._ends_at:
            if self._left_out:
                note = f" ({self._left_out} earlier lines left out)"
            self._ends_at, self._callers = now + _WINDOW_SECONDS, set()
            self._repeats = self._left_out = 0
        if caller not in self._callers and len(self._callers) < _CALLERS_PER_WINDOW:
            self._callers.add(caller)
        elif self._repeats < _REPEATS_PER_WINDOW:
            self._repeats += 1
        else:
            self._left_out += 1
            return None
        return note


_refusals = Ration()


def log_refusal(reason: str, peer: str, why: str, caller: Caller) -> None:
    # A caller with no name is known by its host, since it may use a new port for each call.
    who = caller if caller.actor else (caller.run, peer.rpartition(":")[0])
    if (note := _refusals.admit(who, time.monotonic())) is None:
        return
    names = {key: readable(sent) for key, sent in caller._asdict().items() if sent}
    named = "".join(f" {key}={json.dumps(name, ensure_ascii=False)}" for key, name in names.items())
    fields = {"peer": peer, "reason": reason, **names}
    log.warning("refused %s%s (%s): %s%s", peer, named, reason, printable(why), note, extra=fields)


class _OtherLines(logging.Filter):
    """Rations the warnings and the errors that are not refusals."""

    def __init__(self) -> None:
        super().__init__()
        self._rations: defaultdict[int, Ration] = defaultdict(Ration)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or hasattr(record, "reason"):
            return True
        note = self._rations[record.levelno].admit(None, time.monotonic())
        if note:
            record.msg = f"{record.msg}{note}"
        return note is not None


def configure_logs(settings: Settings) -> None:
    handler = logging.StreamHandler()
    # gRPC logs a header that is not UTF-8 in full, though it may be a token, and then carries on.
    handler.addFilter(lambda record: not str(record.msg).startswith("Invalid encoding on"))
    handler.addFilter(_OtherLines())
    if settings.log_format == "json":
        names = {"levelname": "level"}
        handler.setFormatter(
            JsonFormatter("%(levelname)s %(message)s", rename_fields=names, timestamp="time")
        )
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    log.setLevel(settings.log_level.upper())
