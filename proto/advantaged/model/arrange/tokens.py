"""Padded responses as packed steps, where a step is a valid token, a turn or a whole row."""

from abc import abstractmethod

import numpy as np

from advantaged.model.arrange.axes import Layout
from advantaged.model.arrays import FLOAT64, Array, Shape
from advantaged.model.batch import Estimate
from advantaged.model.errors import InvalidRolloutError


class TokenLayout(Layout):
    """The way between [B, T] arrays and steps. It keeps no view of the caller's memory."""

    lengths: Array
    """The steps in each row."""
    counts: dict[str, Array]
    """The packed responses' `tokens` and `trained_tokens`, where they are not all 1."""

    def __init__(self, mask: Array, loss_mask: Array | None, shape: Shape) -> None:
        """`shape` is the mask's, or [B] if the caller has no axis of tokens."""
        self._trained = mask.copy() if loss_mask is None else mask & loss_mask
        self._shape = shape
        self.time_axis = len(shape) - 1

    @abstractmethod
    def first(self, per_token: Array) -> Array:
        """The entry of each step's first token."""

    @abstractmethod
    def sums(self, per_token: Array) -> Array:
        """The sum over each step's tokens."""

    @abstractmethod
    def spread(self, per_step: Array) -> Array:
        """Each step's entry at its tokens, and 0 at those that are masked or not trained on."""

    @abstractmethod
    def _first_token(self, step: int) -> int:
        """Its index in the flattened mask."""

    def restore(self, estimate: Estimate) -> Estimate:
        assert estimate.returns is not None
        mask = self._trained if estimate.mask is None else self.spread(estimate.mask)
        return Estimate(
            self.spread(estimate.advantages).reshape(self._shape),
            self.spread(estimate.returns).reshape(self._shape),
            mask.reshape(self._shape),
            estimate.moments,
            estimate.groups,
        )

    def locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        if len(error.index) < 2 or error.field == "scores":
            return error.at(error.index[::-1])
        step, row = error.index
        token = self._first_token(self.lengths[:row].sum() + step)
        return error.at(map(int, np.unravel_index(token, self._shape)))


class Tokens(TokenLayout):
    """Each valid token is a step."""

    def __init__(self, mask: Array, loss_mask: Array | None, shape: Shape) -> None:
        super().__init__(mask, loss_mask, shape)
        self._mask = self._trained if loss_mask is None else mask.copy()
        self.lengths = self._mask.view(np.uint8).sum(axis=1, dtype=np.uint32).astype(np.int64)
        self.counts = {} if loss_mask is None else {"trained_tokens": loss_mask[mask]}

    def first(self, per_token: Array) -> Array:
        return np.asarray(per_token[self._mask])

    def sums(self, per_token: Array) -> Array:
        return self.first(per_token)

    def spread(self, per_step: Array) -> Array:
        per_token = np.zeros(self._mask.shape, per_step.dtype)
        per_token[self._mask] = per_step  # A step that is not trained on has an entry of 0.
        return per_token

    def _first_token(self, step: int) -> int:
        return int(np.flatnonzero(self._mask)[step])


class Spans(TokenLayout):
    """Each step is a turn, or a whole row.

    The flattened mask is cut into spans of tokens that are alike, so the work is done per span.
    """

    def __init__(
        self, mask: Array, loss_mask: Array | None, shape: Shape, turns: Array | str | None
    ) -> None:
        """With `turns` of None each row is one step, even if it has no valid token."""
        super().__init__(mask, loss_mask, shape)
        rows, width = mask.shape
        valid, changes = mask.reshape(-1), np.empty(mask.size, bool)
        np.not_equal(valid[1:], valid[:-1], out=changes[1:])
        changes[:: max(width, 1)] = True
        for other in (loss_mask, turns):
            if isinstance(other, np.ndarray):
                flat = other.reshape(-1)
                changes[1:] |= (flat[1:] != flat[:-1]) & valid[1:]
        self._starts = np.flatnonzero(changes)
        self._sizes = np.diff(self._starts, append=mask.size)
        self._valid = np.flatnonzero(valid[self._starts])
        starts, sizes = self._starts[self._valid], self._sizes[self._valid]

        self._steps = row = starts // max(width, 1)
        """The step of each valid span."""
        self.lengths = np.ones(rows, np.int64)
        if turns is not None:
            opens = np.diff(row, prepend=-1) > 0
            if isinstance(turns, str):
                opens[1:] |= np.diff(self._valid) > 1
            else:
                ids = turns.reshape(-1)[starts]
                opens[1:] |= ids[1:] != ids[:-1]
            self._steps = np.cumsum(opens) - 1
            self.lengths = np.bincount(row[opens], minlength=rows)
        self._is_trained = self._trained.reshape(-1)[starts]
        self.counts = {
            "tokens": self._by_step(sizes).astype(np.int64),
            "trained_tokens": self._by_step(sizes * self._is_trained).astype(np.int64),
        }

    def _by_step(self, per_valid_span: Array) -> Array:
        return np.bincount(self._steps, per_valid_span, self.lengths.sum())

    def _first_tokens(self) -> Array:
        spans = self._steps.searchsorted(np.arange(self.lengths.sum()))
        return np.asarray(self._starts[self._valid[spans.clip(max=len(self._valid) - 1)]])

    def first(self, per_token: Array) -> Array:
        return np.asarray(per_token[np.unravel_index(self._first_tokens(), per_token.shape)])

    def sums(self, per_token: Array) -> Array:
        with np.errstate(all="ignore"):  # Masked tokens may hold anything.
            spans = np.add.reduceat(per_token.reshape(-1), self._starts, dtype=FLOAT64)
        return self._by_step(spans[self._valid]).astype(FLOAT64, copy=False)

    def spread(self, per_step: Array) -> Array:
        per_span = np.zeros(len(self._starts), per_step.dtype)
        per_span[self._valid[self._is_trained]] = per_step[self._steps[self._is_trained]]
        return np.repeat(per_span, self._sizes).reshape(self._trained.shape)

    def _first_token(self, step: int) -> int:
        return int(self._first_tokens()[step])
