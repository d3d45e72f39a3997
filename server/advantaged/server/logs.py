"""Logs that people or machines can read, and that clients cannot flood."""

import logging
import time

from pythonjsonlogger.json import JsonFormatter

from advantaged.server.settings import Settings

log = logging.getLogger("advantaged")

_LINES_PER_WINDOW = 10
_WINDOW_SECONDS = 10.0


class _Ration(logging.Filter):
    """Lets a few warnings, and a few errors, through per window, and counts the rest."""

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[int, tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        now = time.monotonic()
        ends_at, seen = self._windows.get(record.levelno, (now, 0))
        if now >= ends_at:
            if seen > _LINES_PER_WINDOW:
                record.msg = f"{record.msg} ({seen - _LINES_PER_WINDOW} earlier lines left out)"
            ends_at, seen = now + _WINDOW_SECONDS, 0
        self._windows[record.levelno] = ends_at, seen + 1
        return seen < _LINES_PER_WINDOW


def configure_logs(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(_Ration())
    if settings.log_format == "json":
        names = {"levelname": "level"}
        handler.setFormatter(
            JsonFormatter("%(levelname)s %(message)s", rename_fields=names, timestamp="time")
        )
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    log.setLevel(settings.log_level.upper())
