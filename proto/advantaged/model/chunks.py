"""The checks that tie the chunks of a continuing rollout together."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from advantaged.model.arrays import FLOAT64, Array, ArrayLike, as_floats
from advantaged.model.batch import Batch
from advantaged.model.bundle import require_alike
from advantaged.model.checks import check, require_constant_in_time, require_estimator
from advantaged.model.errors import InvalidRolloutError
from advantaged.model.estimators import Estimator, as_count
from advantaged.model.layout import Layout
from advantaged.model.rollout import Rollout


class ChunkChecks:
    """Checks each chunk against the stream's settings and the chunks before it."""

    def __init__(
        self,
        estimator: Estimator,
        batch_shape: int | Sequence[int],
        lookahead: int | None,
        autoreset: str | None = None,
    ) -> None:
        require_estimator(estimator)
        if not estimator.streams:
            raise InvalidRolloutError(
                "estimator",
                f"is {type(estimator).__name__}, which needs whole trajectories; use compute",
            )
        shape = np.atleast_1d(batch_shape)
        if shape.size and (shape.ndim > 1 or shape.dtype.kind not in "iu" or shape.min() < 0):
            raise InvalidRolloutError("batch_shape", "must be a tuple of sizes, such as (8,)")
        self.estimator = estimator
        self.row = Layout.of((1, *shape.tolist()), 0)
        self.lookahead = None if lookahead is None else as_count("lookahead", lookahead)
        self.autoreset = autoreset
        self._has_values: bool | None = None

    def check(self, chunk: Rollout) -> tuple[Batch, Layout]:
        """The chunk as rows."""
        if self.autoreset and isinstance(chunk, Rollout) and chunk.autoreset is None:
            chunk = replace(chunk, autoreset=self.autoreset)
        batch, layout = check(chunk, self.estimator, packed=False, continued=bool(self.autoreset))
        if layout.batch_shape != self.row.batch_shape:
            raise InvalidRolloutError(
                "rewards",
                f"has shape {list(layout.shape)}, which is not a time axis beside the stream's "
                f"batch_shape {list(self.row.batch_shape)}",
            )
        require_constant_in_time(self.estimator, layout.time_axis)
        if self._has_values is None:
            self._has_values = "values" in batch.per_step
        require_alike(batch, self._has_values, self.autoreset)
        self.autoreset = batch.autoreset
        return batch, layout

    def check_last_values(self, last_values: ArrayLike | None) -> Array | None:
        """The argument of a flush as a vector."""
        if last_values is None:
            return None
        return self.row.checked_batch("last_values", as_floats("last_values", last_values, FLOAT64))
