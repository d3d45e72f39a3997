"""Finding the input behind an answer that is not finite. Good input never pays for the search."""

import numpy as np

from advantaged.engine.steps import Steps
from advantaged.model import InvalidRolloutError, NonFiniteError, Rollout
from advantaged.model.fields import fields_of

_FIELDS = fields_of(Rollout)


def diagnose(steps: Steps) -> InvalidRolloutError:
    batch = steps.batch
    read = {
        name: steps[name].reshape(-1)
        for name, field in _FIELDS.items()
        if field.at_valid_steps and name in steps.inputs
    }
    if not batch.estimator.uses_baseline:
        read.pop("values", None)
    for name, numbers in read.items():
        if (bad := np.flatnonzero(~np.isfinite(numbers))).size:
            problem = f"is {numbers[bad[0]]} (as {batch.dtype}) at a valid step; it must be finite"
            return NonFiniteError(name, problem, steps.coordinates(bad[0]))

    in_force = steps.ends_in_force()
    for position, end in enumerate(steps.ends):
        bad = np.flatnonzero((in_force[end.steps] == position) & ~np.isfinite(end.bootstraps))
        if bad.size:
            per_step = _FIELDS[end.field].per == "step"
            entry = np.arange(batch.size if per_step else batch.trajectories)[end.entries][bad[0]]
            index = batch.coordinates(entry) if per_step else (entry,)
            if not np.ndim(end.bootstraps):
                problem = f"is missing, but {_FIELDS[end.field].bootstraps}"
                return InvalidRolloutError(end.field, problem, index)
            return _bad_bootstrap(end.field, end.bootstraps[bad[0]], index)
    if "next_values" in batch.per_step and steps.following is not None:
        following = steps.following.reshape(-1)
        if (bad := np.flatnonzero((in_force < 0) & ~np.isfinite(following))).size:
            return _bad_bootstrap("next_values", following[bad[0]], steps.coordinates(bad[0]))

    name = max(read, key=lambda name: np.abs(read[name]).max())
    return NonFiniteError(
        name,
        f"is the largest input, and the answer overflows {batch.dtype}; scale the inputs down"
        + (" or clip the ratios" if "log_ratios" in read else ""),
        steps.coordinates(np.abs(read[name]).argmax()),
    )


def _bad_bootstrap(name: str, value: float, index: tuple[int, ...]) -> NonFiniteError:
    # Joining rollouts or chunks fills in NaN for those that left the field out.
    found = "nan or missing" if np.isnan(value) and _FIELDS[name].absent is not None else value
    return NonFiniteError(name, f"is {found}, but {_FIELDS[name].bootstraps}", index)
