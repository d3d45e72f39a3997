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
    starts = batch.per_trajectory["starts_with_reset"]
    firsts: int | Array = 0
    if batch.lengths is not None:
        present = batch.lengths > 0
        firsts, starts = batch.offsets[:-1][present], starts[present]
    filler = np.zeros(batch.shape, bool)
    if ended is not None:
        filler[1:] = ended[:-1]
    filler[firsts] = starts
    if ended is not None and (filler & ended).any():
        # In a run of flags, real rows and filler alternate from the last row known to be real.
        rows = np.arange(len(filler)).reshape(-1, *[1] * (filler.ndim - 1))
        real = np.where(filler, -1, rows)
        real[firsts] = firsts - starts.astype(int)
        filler = (rows - np.maximum.accumulate(real, axis=0)) & 1 == 1
    return filler
