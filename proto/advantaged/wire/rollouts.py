"""Rollouts on the wire."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from advantaged.model import InvalidRolloutError, Rollout
from advantaged.model.arrays import Array, as_flags, as_floats, contiguous, float_dtype, id_codes
from advantaged.model.batch import Batch
from advantaged.model.rollout import PER_TRAJECTORY_FIELDS
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.frames import Fields, Plan
from advantaged.wire.tensors import TensorReader, TensorWriter

_AUTORESET = {
    None: pb.AUTORESET_UNSPECIFIED,
    "same_step": pb.AUTORESET_SAME_STEP,
    "next_step": pb.AUTORESET_NEXT_STEP,
}
_MODES = {code: mode for mode, code in _AUTORESET.items()}


def write_batch(batch: Batch, tensors: TensorWriter) -> Fields:
    arrays = batch.per_step | batch.per_trajectory
    final_values = arrays.pop("final_values", None)
    if final_values is not None and "truncated" in arrays and batch.autoreset != "next_step":
        arrays["truncated"] = truncated = contiguous(arrays["truncated"])
        where = np.unravel_index(truncated.reshape(-1).nonzero()[0], batch.shape)
        arrays["sparse_final_values"] = final_values[where]
    if "groups" in arrays:
        arrays["groups"] = id_codes(arrays["groups"])
    if batch.lengths is not None:
        arrays["lengths"] = batch.lengths
    described = [(name, tensors.write(array)) for name, array in arrays.items()]
    return Fields([*described, ("autoreset", _AUTORESET[batch.autoreset])])


def plan_rollout(message: pb.Rollout, tensors: TensorReader) -> Plan[tuple[Rollout, Array | None]]:
    """The rollout, unchecked, and its trajectories' lengths if it is ragged."""
    if message.autoreset not in _MODES:
        raise InvalidRolloutError("autoreset", f"is {message.autoreset}, not a known mode")
    scalars = {
        "rewards": None,
        "autoreset": _MODES[message.autoreset],
        "time_axis": message.time_axis,
    }
    arrays = [
        (field.name, tensors.plan(field.name, value, field.name in PER_TRAJECTORY_FIELDS))
        for field, value in message.ListFields()
        if isinstance(value, pb.Tensor)
    ]
    names = message.group_names or None

    def read(payload: memoryview) -> tuple[Rollout, Array | None]:
        fields: dict[str, Any] = scalars.copy()
        for name, read_array in arrays:
            fields[name] = read_array(payload)
        lengths = fields.pop("lengths", None)
        if (sparse := fields.pop("sparse_final_values", None)) is not None:
            _require_unset(fields, "final_values", "sparse_final_values")
            fields["final_values"] = _dense(sparse, fields.get("truncated"))
        if names:
            _require_unset(fields, "groups", "group_names")
            fields["groups"] = _named_groups(names, fields, lengths)
        return Rollout(**fields), lengths

    return read


def _require_unset(fields: dict[str, Any], field: str, alternative: str) -> None:
    if field in fields:
        raise InvalidRolloutError(field, f"is set together with {alternative}; set one")


def _dense(sparse: Array, truncated: Array | None) -> Array:
    if truncated is None:
        raise InvalidRolloutError("truncated", "is missing; sparse_final_values needs it")
    where = as_flags("truncated", truncated).reshape(-1).nonzero()[0]
    if sparse.shape != where.shape:
        raise InvalidRolloutError(
            "sparse_final_values",
            f"has shape {list(sparse.shape)}; pass one value for each of {len(where)} truncations",
        )
    dense = np.zeros(truncated.size, float_dtype(sparse))
    dense[where] = as_floats("sparse_final_values", sparse, dense.dtype)
    return dense.reshape(truncated.shape)


def _named_groups(names: Sequence[str], fields: dict[str, Any], lengths: Array | None) -> Array:
    axis, steps = fields["time_axis"], np.shape(fields["rewards"])
    shape = steps[:axis] + steps[axis + 1 :] if lengths is None else lengths.shape
    if len(names) != math.prod(shape):
        raise InvalidRolloutError(
            "group_names", f"has {len(names)} names for {math.prod(shape)} trajectories"
        )
    return np.fromiter(names, object).reshape(shape)
