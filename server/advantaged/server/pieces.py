"""Counting a call that a client has cut into pieces as the whole call would count."""

from advantaged.engine.tally import Tally
from advantaged.wire.incoming import PieceOf

_MOST_CALLS, _MOST_TALLIES = 256, 1024  # Beyond these, what is held counts at once.


class OpenCalls:
    """The calls of one stream that have more pieces to come."""

    def __init__(self) -> None:
        self._held: dict[int, list[Tally] | None] = {}
        """None for a call that has been refused."""

    def answered(self, piece: PieceOf, tallies: list[Tally]) -> list[Tally]:
        """The tallies that count now: a call's, once its last piece is good too."""
        held = self._held.setdefault(piece.call, [])
        if held is not None:
            held += tallies
        if not piece.following or len(held or ()) > _MOST_TALLIES:
            return self._held.pop(piece.call) or []
        return self._make_room()

    def refused(self, piece: PieceOf) -> tuple[bool, list[Tally]]:
        """Whether it is the call's first refusal, and any other tallies that count now."""
        first = self._held.pop(piece.call, []) is not None
        if piece.following:
            self._held[piece.call] = None
        return first, self._make_room()

    def close(self) -> list[Tally]:
        """The stream has ended, and these calls go on elsewhere."""
        return [tally for held in self._held.values() for tally in held or ()]

    def _make_room(self) -> list[Tally]:
        if len(self._held) <= _MOST_CALLS:
            return []
        return self._held.pop(next(iter(self._held))) or []
