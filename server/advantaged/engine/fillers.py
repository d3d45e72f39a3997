"""Gymnasium's next-step autoreset: which rows are filler."""

import numpy as np

from advantaged.model.arrays import Array
from advantaged.model.batch import Batch


def end_flags(batch: Batch) -> Array | None:
    """Where either flag is set."""
    terminated, truncated = batch.per_step.get("terminated"), batch.per_step.get("truncated")
    if terminated is None or truncated is None:
        return truncated if terminated is None else terminated
    return terminated | truncated


def filler_rows(batch: Batch, ended: Array | None) -> Array:
    """True on each row that follows an episode end. A filler row's own flags do not count."""
    filler = _after(batch, ended)
    if ended is None or not (filler & ended).any():
        return filler
    # In a run of flags, real rows and filler alternate.
    stride = batch.shape[1] if batch.lengths is None else 1
    flags = ended.reshape(-1).nonzero()[0]
    flags = flags[np.argsort(flags % stride, kind="stable")]
    opens_run = np.diff(flags, prepend=-2 * stride) != stride
    if batch.lengths is not None:
        opens_run |= batch.offsets[batch.offsets.searchsorted(flags)] == flags
    numbers = np.arange(len(flags))
    opener = np.maximum.accumulate(numbers * opens_run)
    on_filler = (numbers - opener + filler.reshape(-1)[flags[opener]]) & 1 == 1
    counted = ended.copy()
    counted.reshape(-1)[flags[on_filler]] = False
    return _after(batch, counted)


def _after(batch: Batch, ended: Array | None) -> Array:
    starts = batch.per_trajectory["starts_with_reset"]
    after = np.zeros(batch.shape, bool)
    if ended is not None:
        after[1:] = ended[:-1]
    if batch.lengths is None:
        after[0] = starts
    else:
        present = batch.lengths > 0
        after[batch.offsets[:-1][present]] = starts[present]
    return after
