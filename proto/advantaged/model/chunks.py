"""The checks that tie the chunks of a continuing rollout together."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from advantaged.model.arrange.axes import Axes
from advantaged.model.arrange.joins import require_alike
from advantaged.model.arrays import FLOAT64, Array, ArrayLike, as_floats
from advantaged.model.batch import Batch
from advantaged.model.calls import as_plain_rollout, require_constant_in_time, require_rollout
from advantaged.model.checks import check_rollout
from advantaged.model.errors import InvalidRolloutError
from advantaged.model.estimators import Estimator, as_count, require_estimator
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
        self.row = Axes.of((1, *shape.tolist()), 0)
        self.lookahead = None if lookahead is None else as_count("lookahead", lookahead)
        self._options: dict[str, Any] = {"autoreset": autoreset} if autoreset else {}
        self._first_fields: set[str] = set()

    def check(self, chunk: Rollout) -> tuple[Batch, Axes]:
        """The chunk as rows of its own. A refusal changes nothing."""
        require_rollout(chunk)
        if chunk.responses is not None:
            chunk = as_plain_rollout(chunk)
        batch, axes = check_rollout(chunk, self.estimator, packed=False, earlier=self._options)
        if axes.batch_shape != self.row.batch_shape:
            raise InvalidRolloutError(
                "rewards",
                f"has shape {list(axes.shape)}, which is not a time axis beside the stream's "
                f"batch_shape {list(self.row.batch_shape)}",
            )
        require_constant_in_time(batch)
        first_fields = self._first_fields or {*batch.per_step, *batch.per_trajectory}
        require_alike(batch, first_fields, self._options)
        self._first_fields, self._options = first_fields, batch.options
        batch.detach()
        return batch, axes

    def check_last_values(self, last_values: ArrayLike | None) -> Array | None:
        """The argument of a flush as a vector."""
        if last_values is None:
            return None
        if "next_values" in self._first_fields:
            problem = "is given beside the chunks' next_values, which take its place; call flush()"
            raise InvalidRolloutError("last_values", problem)
        array = as_floats("last_values", last_values, FLOAT64)
        return self.row.per_trajectory("last_values", array, scalar=True).copy()
