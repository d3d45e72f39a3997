"""Finding the input behind an answer that is not finite. Good input never pays for the search."""

import numpy as np

from advantaged.engine.steps import Steps
from advantaged.model import InvalidRolloutError, NonFiniteError

_WHY_NEEDED = {
    "last_values": "the episode is still running at the last step: pass V of the state after it, "
    "or flag the step as terminated",
    "final_values": "the step is truncated: pass V of the episode's true last observation",
    "values": "with autoreset='next_step' this filler row's value bootstraps the truncated step "
    "before it",
}


def diagnose(steps: Steps) -> InvalidRolloutError:
    batch = steps.batch
    grouped = "groups" in batch.estimator.needs
    for field in ("values", "rewards", "log_ratios"):
        if field in steps and (field != "values" or batch.estimator.uses_baseline):
            flat = steps[field].reshape(-1)
            if (bad := np.flatnonzero(~np.isfinite(flat))).size:
                problem = f"is {flat[bad[0]]} (as {batch.dtype}) at a valid step; it must be finite"
                return NonFiniteError(field, problem, steps.coordinates(bad[0]))

    for bootstrap in () if grouped else map(steps.in_force, steps.bootstraps):
        _, field, entries = bootstrap
        assert not isinstance(entries, slice)
        values = np.broadcast_to(steps.bootstrap_values(bootstrap), entries.shape)
        if (bad := np.flatnonzero(~np.isfinite(values))).size:
            entry, value = int(entries[bad[0]]), values[bad[0]]
            index = (entry,) if field == "last_values" else batch.coordinates(entry)
            if field not in batch.per_step and field not in batch.per_trajectory:
                return InvalidRolloutError(field, f"is missing, but {_WHY_NEEDED[field]}", index)
            # Joining rollouts or chunks fills in NaN for those that left the field out.
            found = "nan or missing" if np.isnan(value) else value
            return NonFiniteError(field, f"is {found}, but {_WHY_NEEDED[field]}", index)

    sizes = {f: np.abs(steps[f]) for f in ("rewards", "values") if f in steps}
    field = max(sizes, key=lambda name: sizes[name].max())
    return NonFiniteError(
        field,
        f"is the largest input, and the answer overflows {batch.dtype}; scale the inputs down"
        + (" or clip the ratios" if "log_ratios" in steps else ""),
        steps.coordinates(int(sizes[field].argmax())),
    )
