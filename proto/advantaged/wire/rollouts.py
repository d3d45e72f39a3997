"""Rollouts on the wire."""

import math
from typing import Any

import numpy as np

from advantaged.model import InvalidRolloutError, Rollout
from advantaged.model.arrays import Array, as_flags, as_floats, contiguous, float_dtype, id_codes
from advantaged.model.batch import Batch
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.tensors import TensorReader, TensorWriter

_AUTORESET = {
    None: pb.AUTORESET_UNSPECIFIED,
    "same_step": pb.AUTORESET_SAME_STEP,
    "next_step": pb.AUTORESET_NEXT_STEP,
}
_MODES = {code: mode for mode, code in _AUTORESET.items()}
_PER_TRAJECTORY = ("last_values", "starts_with_reset", "groups")


def write_batch(message: pb.Rollout, batch: Batch, tensors: TensorWriter) -> None:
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
    for name, array in arrays.items():
        tensors.write(getattr(message, name), array)
    message.autoreset = _AUTORESET[batch.autoreset]


def read_rollout(message: pb.Rollout, tensors: TensorReader) -> tuple[Rollout, Array | None]:
    """The rollout, unchecked, and its trajectories' lengths if it is ragged."""
    fields: dict[str, Any] = {"rewards": None}
    for descriptor, value in message.ListFields():
        name = descriptor.name
        is_tensor = isinstance(value, pb.Tensor)
        fields[name] = tensors.read(name, value, name in _PER_TRAJECTORY) if is_tensor else value
    if "autoreset" in fields:
        if fields["autoreset"] not in _MODES:
            raise InvalidRolloutError("autoreset", f"is {fields['autoreset']}, not a known mode")
        fields["autoreset"] = _MODES[fields["autoreset"]]
    lengths = fields.pop("lengths", None)
    if "sparse_final_values" in fields:
        _replace(fields, "sparse_final_values", "final_values")
        fields["final_values"] = _dense(fields["final_values"], fields.get("truncated"))
    if "group_names" in fields:
        _replace(fields, "group_names", "groups")
        fields["groups"] = _named_groups(fields, lengths)
    return Rollout(**fields), lengths


def _replace(fields: dict[str, Any], alternative: str, field: str) -> None:
    if field in fields:
        raise InvalidRolloutError(field, f"is set together with {alternative}; set one")
    fields[field] = fields.pop(alternative)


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


def _named_groups(fields: dict[str, Any], lengths: Array | None) -> Array:
    names, axis = fields["groups"], fields.get("time_axis", 0)
    steps = np.shape(fields["rewards"])
    shape = steps[:axis] + steps[axis + 1 :] if lengths is None else lengths.shape
    if len(names) != math.prod(shape):
        raise InvalidRolloutError(
            "group_names", f"has {len(names)} names for {math.prod(shape)} trajectories"
        )
    return np.fromiter(names, object).reshape(shape)
