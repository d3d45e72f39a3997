"""Scores compared within their groups."""

import math
import statistics
from types import SimpleNamespace

import numpy as np

from advantaged.model import GDPO, GRPO, RLOO

GROUPED = (GRPO, RLOO, GDPO)


def epsilon(*parts):
    """That of float32 if any part of a score came as float32 or narrower."""
    dtypes = [np.asarray(part).dtype for part in parts if part is not None]
    narrow = any(dtype.kind == "f" and dtype.itemsize <= 4 for dtype in dtypes)
    return float(np.finfo(np.float32 if narrow else np.float64).eps)


def compared(estimator, trajectory, everyone):
    """A trajectory's advantage, and the statistics of its group."""
    group = [other for other in everyone if other.group == trajectory.group]
    scored = [other for other in group if other.score is not None]
    scores = [other.score for other in scored]
    precision = max(other.epsilon for other in everyone)
    if isinstance(estimator, GDPO):
        advantage, tied = _by_function(estimator, trajectory, scored, precision)
    else:
        rounding = _rounding(scores, precision)
        advantage, tied = 0.0, _tied(scores, rounding)
        if not tied and trajectory.places:
            advantage = _relative(estimator, trajectory, scored, everyone, rounding)
    return SimpleNamespace(
        advantage=advantage,
        mean=statistics.fmean(scores) if scores else math.nan,
        std=statistics.stdev(scores) if len(scores) > 1 else math.nan,
        size=len(group),
        tied=tied,
    )


def _rounding(scores, precision):
    return 4 * precision * max(map(abs, scores), default=0)


def _tied(scores, rounding):
    return len(scores) < 2 or max(scores) - min(scores) <= rounding


def _relative(estimator, trajectory, scored, everyone, rounding):
    scores = [other.score for other in scored]
    others = [other.score for other in scored if other is not trajectory]
    if isinstance(estimator, RLOO):
        return trajectory.score - statistics.fmean(others)
    match estimator.baseline:
        case "mean":
            baseline = statistics.fmean(scores)
        case "others":
            baseline = statistics.fmean(others)
        case "length":
            baseline = statistics.fmean(scores, [len(other.places) for other in scored])
    match estimator.scale:
        case False:
            scale = 1
        case True:
            scale = statistics.stdev(scores) + estimator.eps
        case "batch":
            scale = statistics.stdev(t.score for t in everyone if t.score is not None)
            scale += estimator.eps
        case "others":
            scale = 1 if _tied(others, rounding) else statistics.stdev(others) + estimator.eps
        case "mean":
            scale = statistics.fmean(scores)
            if scale <= rounding:
                return 0.0
    return (trajectory.score - baseline) / scale


def _by_function(estimator, trajectory, scored, precision):
    advantage, all_tied = 0.0, True
    for k, (weight, score) in enumerate(trajectory.functions):
        scores = [other.functions[k][1] for other in scored if other.functions[k][1] is not None]
        if not _tied(scores, _rounding(scores, precision)):
            all_tied = False
            if score is not None:
                scale = statistics.stdev(scores) + estimator.eps
                advantage += weight * (score - statistics.fmean(scores)) / scale
    return advantage, all_tied
