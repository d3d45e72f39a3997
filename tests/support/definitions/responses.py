"""The arguments of `Rollout.from_responses`, as a dict, read one token at a time."""

import math
from itertools import pairwise

import numpy as np

from tests.support.definitions.groups import epsilon
from tests.support.definitions.steps import Step, Trajectory


def result_shape(arguments):
    mask = arguments.get("mask")
    return (len(arguments["scores"]),) if mask is None else np.shape(mask)


def trajectory_rows(arguments):
    """The rows of each trajectory."""
    ids, rows = arguments.get("trajectories"), {}
    for row in range(result_shape(arguments)[0]):
        rows.setdefault(row if ids is None else ids[row], []).append(row)
    return list(rows.values())


def trajectories(arguments):
    given = {name: value for name, value in arguments.items() if value is not None}
    return [_trajectory(given, rows) for rows in trajectory_rows(given)]


def _trajectory(given, rows):
    last = rows[-1]
    steps = [
        Step(places, [("token_rewards", at) for at in places if "token_rewards" in given])
        for row in rows
        for places in turns(given, row)
    ]
    earned = [np.asarray(given[name])[at].item() for step in steps for name, at in step.rewards]
    functions, weighted = [], []
    if "scores" in given:
        scores = np.array(given["scores"][last], float).reshape(-1).tolist()
        weights = np.array(given.get("weights", [1] * len(scores)), float).tolist()
        scores = [None if math.isnan(score) else score for score in scores]
        functions = list(zip(weights, scores, strict=True))
        weighted = [weight * score for weight, score in functions if score is not None]
    scored = bool(weighted if "scores" in given else steps)
    if scored and steps:
        steps[-1].score = math.fsum(weighted)
        for step, later in pairwise(steps):
            step.bootstrap = "values", later.places[0]
        if "truncated" in given and given["truncated"][last]:
            steps[-1].bootstrap = "last_values", (last,)
    return Trajectory(
        episodes=[steps] if scored and steps else [],
        slots=[(row,) for row in rows],
        group=given["groups"][last] if "groups" in given else None,
        score=math.fsum(weighted + earned) if scored else None,
        functions=functions,
        epsilon=epsilon(*map(given.get, ("scores", "weights", "token_rewards"))),
    )


def turns(given, row):
    """The tokens of each of a row's steps."""
    if "mask" not in given:
        return [[(row,)]]
    ids, found, before = given.get("turns"), [], None
    for t in np.flatnonzero(given["mask"][row]).tolist():
        if ids is None or before is None:
            same = False
        elif isinstance(ids, str):
            same = t == before + 1
        else:
            same = ids[row][t] == ids[row][before]
        if not same:
            found.append([])
        found[-1].append((row, t))
        before = t
    return found
