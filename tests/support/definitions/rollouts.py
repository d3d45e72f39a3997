"""A rollout's flags and masks, read one trajectory and one row at a time."""

import math
from dataclasses import dataclass, field

import numpy as np

from tests.support.definitions.groups import epsilon
from tests.support.definitions.steps import Step, Trajectory


@dataclass
class Episode:
    rows: list = field(default_factory=list)
    waiting: dict = field(default_factory=dict)
    """For each valid row, the masked rows that follow it in the episode."""
    bootstrap: tuple | None = ("last_values", None)
    """The field and row of the value after the last step; None after a termination."""
    ended: bool = False


def batch_shape(rollout):
    shape = list(np.shape(rollout.rewards))
    del shape[rollout.time_axis]
    return tuple(shape)


def columns(rollout):
    """For each trajectory: its index among the batch axes, and what selects it from an array."""
    axis = rollout.time_axis % np.ndim(rollout.rewards)
    for index in np.ndindex(batch_shape(rollout)):
        yield index, (*index[:axis], slice(None), *index[axis:])


def place(column, row):
    return tuple(row if isinstance(i, slice) else i for i in column)


def episodes(rollout, index, column):
    """One trajectory's valid rows, episode by episode."""
    length = np.shape(rollout.rewards)[rollout.time_axis]

    def flags(name, default):
        given = getattr(rollout, name)
        return np.full(length, default) if given is None else np.asarray(given, bool)[column]

    terminated, truncated = flags("terminated", False), flags("truncated", False)
    present = flags("mask", True)
    next_step = rollout.autoreset == "next_step"
    filler = next_step and np.broadcast_to(rollout.starts_with_reset, batch_shape(rollout))[index]
    found = [Episode()]
    for t in range(length):
        episode = found[-1]
        if filler:
            filler = False
            continue
        if present[t]:
            episode.rows.append(t)
            episode.waiting[t] = []
        elif episode.rows:
            episode.waiting[episode.rows[-1]].append(t)
        if terminated[t] or truncated[t]:
            episode.ended = True
            if terminated[t]:
                episode.bootstrap = None
            elif not next_step:
                episode.bootstrap = "final_values", t
            elif t + 1 < length:
                episode.bootstrap = "values", t + 1
            found.append(Episode())
            filler = next_step
    return [episode for episode in found if episode.rows]


def waiting_steps(rollout):
    """True on each masked step that follows a valid step of its episode."""
    waiting = np.zeros(np.shape(rollout.rewards), bool)
    for index, column in columns(rollout):
        for episode in episodes(rollout, index, column):
            for rows in episode.waiting.values():
                waiting[column][rows] = True
    return waiting


def trajectories(rollout):
    rewards, found = np.asarray(rollout.rewards, float), []
    for index, column in columns(rollout):
        parts = [_steps(rollout, index, column, e) for e in episodes(rollout, index, column)]
        earned = [rewards[at] for part in parts for step in part for _, at in step.rewards]
        score = math.fsum(earned) if parts else None
        group = None if rollout.groups is None else np.asarray(rollout.groups, object)[index]
        found.append(
            Trajectory(parts, [index], group, score, [(1, score)], epsilon(rollout.rewards))
        )
    return found


def _steps(rollout, index, column, episode):
    steps = []
    for row, later in zip(episode.rows, [*episode.rows[1:], None], strict=True):
        carried = episode.waiting[row] if rollout.masked_rewards == "carry" else []
        if later is None and episode.bootstrap is None:
            bootstrap = None
        elif rollout.next_values is not None:
            bootstrap = "next_values", place(column, row)
        elif later is not None:
            bootstrap = "values", place(column, later)
        else:
            name, at = episode.bootstrap
            where = index if at is None else place(column, at)
            bootstrap = name, where if np.ndim(getattr(rollout, name)) else ()
        rewards = [("rewards", place(column, t)) for t in (row, *carried)]
        steps.append(Step([place(column, row)], rewards, bootstrap))
    return steps
