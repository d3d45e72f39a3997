"""Keeping ends of different releases from misreading each other.

A server refuses fields that it does not know. Release 0.1.0, revision 1, ignored them, and had
other rules for some inputs. So a client sends it only what it is sure to answer rightly.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from advantaged.model import GRPO, RLOO, InvalidRolloutError, Moments, Rollout, ServerTooOldError
from advantaged.model.arrange.axes import Layout
from advantaged.model.arrange.trajectories import Trajectories
from advantaged.model.batch import Batch, Estimate
from advantaged.model.episodes import episodes_of
from advantaged.model.scores import Groups

_FIRST_NEW_NUMBER = 16


def _messages_in(message: Message) -> Iterator[tuple[Message, Sequence[tuple[Any, Any]]]]:
    """It and all below it, each with the fields that it sets."""
    yield message, (fields := message.ListFields())
    for field, value in fields:
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _messages_in(inner)


def new_field(request: Message) -> str | None:
    """A field of the request that revision 1 lacks. One that this revision lacks is refused."""
    found = None
    for message, fields in _messages_in(request):
        for unknown in UnknownFieldSet(message):  # type: ignore[attr-defined]
            raise InvalidRolloutError(
                "message",
                f"has field {unknown.field_number} of {message.DESCRIPTOR.name}, which this server "
                "does not know; upgrade the server, or check the client's schema",
            )
        found = found or next((f.name for f, _ in fields if f.number >= _FIRST_NEW_NUMBER), None)
    return found


def too_old(feature: str) -> ServerTooOldError:
    return ServerTooOldError(
        f"the server is too old: release 0.1.0 does not know {feature}; upgrade it"
    )


def for_revision_1(batch: Batch) -> tuple[Batch, Layout | None]:
    """The batch as a plain rollout, and the way back if it was not one."""
    if batch.inputs is Rollout:
        episodes_of(batch)  # Revision 1 drops the masked rewards that this refuses.
        return _without_drop(batch), None
    for name in ("trajectories", "truncated", "skip_nan", "batch_std"):
        if name in batch.per_trajectory or name in batch.options:
            raise too_old(name)
    if batch.options.get("weights", (1.0,)) != (1.0,):
        raise too_old("several reward functions, or weights")
    layout = _Scores(batch) if batch.grouped else Trajectories(batch)
    return layout.batch, layout


def chunk_for_revision_1(chunk: Batch) -> Batch:
    """A chunk alone does not show whether a masked reward is in an episode, so none is risked."""
    rewards, mask = chunk.per_step["rewards"], chunk.per_step.get("mask")
    unstated = mask is not None and "masked_rewards" not in chunk.options
    if unstated and (((rewards != 0) & np.isfinite(rewards)) > mask).any():
        raise too_old("what to do with a reward on a masked step, unless masked_rewards='drop'")
    return _without_drop(chunk)


def _without_drop(batch: Batch) -> Batch:
    stated = {k: v for k, v in batch.options.items() if (k, v) != ("masked_rewards", "drop")}
    return replace(batch, options=stated)


class _Scores(Layout):
    """Groups as one row of rewards, with the rules that revision 1 lacks applied on this side."""

    def __init__(self, responses: Batch) -> None:
        estimator, self._counts = responses.estimator, responses.per_step["trained_tokens"]
        if isinstance(estimator, GRPO | RLOO):
            estimator = replace(estimator, group_size=None)
        self._dtype = responses.dtype
        with np.errstate(all="ignore"):
            groups = Groups(responses)
            self._stats = groups.stats(groups.tied)
        per_step = {"rewards": groups.totals[None], "mask": groups.scores.scored[None]}
        shape, dtype = (1, responses.trajectories), groups.totals.dtype
        self.batch = Batch(Rollout, per_step, {"groups": groups.codes}, {}, estimator, shape, dtype)

    def restore(self, estimate: Estimate) -> Estimate:
        assert estimate.returns is not None
        mask = self._counts > 0
        advantages = np.where(mask & ~self._stats.tied, estimate.advantages[0], 0).astype(
            self._dtype
        )
        returns = np.where(mask, estimate.returns[0], 0).astype(self._dtype)
        return Estimate(
            advantages, returns, mask, Moments.of(advantages, self._counts), self._stats
        )

    def locate(self, error: InvalidRolloutError) -> InvalidRolloutError:
        return error.at(error.index[1:], "scores")
