"""Rollouts and responses on the wire. An input and its message's field share a name."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from advantaged.model import InvalidRolloutError
from advantaged.model.arrays import (
    FLOAT32,
    Array,
    as_flags,
    as_floats,
    contiguous,
    float_dtype,
    id_codes,
)
from advantaged.model.batch import Batch
from advantaged.model.fields import fields_of
from advantaged.model.responses import PackedResponses
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.choices import read_choice, write_choice
from advantaged.wire.frames import Fields, Plan
from advantaged.wire.tensors import TensorReader, TensorWriter

Inputs = TypeVar("Inputs")

_SPARSE_FROM_STEPS = 1 << 15  # Below this, the bytes saved are not worth the calls.


def write_inputs(batch: Batch, tensors: TensorWriter, sparse: bool) -> Fields:
    """The batch's message. With `sparse`, rewards that are mostly 0 go by position."""
    fields, described = fields_of(batch.inputs), []
    sparse = sparse and batch.size >= _SPARSE_FROM_STEPS and "values" in batch.per_step
    for name, array in (batch.per_step | batch.per_trajectory).items():
        if name not in fields:  # One of the estimator's.
            continue
        if name == "final_values":
            described += _write_final_values(batch, tensors)
        elif fields[name].holds == "ids":
            described.append((name, tensors.write(id_codes(array).astype(np.int32))))
        elif sparse and name in ("rewards", "token_rewards"):
            described.append((name, tensors.write_maybe_sparse(array)))
        else:
            described.append((name, tensors.write(array)))
    options = batch.options
    if batch.inputs is PackedResponses:
        options = options | {"float32_results": batch.dtype == FLOAT32}
    if batch.lengths is not None and not batch.grouped:  # A group has one step for each row.
        described.append(("lengths", tensors.write(batch.lengths)))
    stated = [(k, write_choice(k, v) if type(v) is str else v) for k, v in options.items()]
    return Fields([*described, *stated])


def _write_final_values(batch: Batch, tensors: TensorWriter) -> list[tuple[str, Fields]]:
    """Only those that a truncation reads."""
    truncated = batch.per_step.get("truncated")
    if truncated is None or batch.options["autoreset"] == "next_step":
        return []
    where = np.unravel_index(contiguous(truncated).reshape(-1).nonzero()[0], batch.shape)
    return [("sparse_final_values", tensors.write(batch.per_step["final_values"][where]))]


def plan_inputs(
    inputs: type[Inputs], message: pb.Rollout | pb.Responses, tensors: TensorReader
) -> Plan[tuple[Inputs, Array | None]]:
    """The inputs, unchecked, and their `lengths` if the message has them."""
    fields, arrays = fields_of(inputs), []  # type: ignore[arg-type]
    stated: dict[str, Any] = {}
    # A lone number is a scalar where one would do, as it does for the id of a lone trajectory.
    lone = isinstance(message, pb.Rollout) and len(message.rewards.shape) < 2
    lone = lone and not message.HasField("lengths")
    for descriptor, value in message.ListFields():
        name = descriptor.name
        if isinstance(value, pb.Tensor):
            field = fields.get(name)
            scalar = field is not None and (field.scalar or (lone and field.per == "trajectory"))
            flags = field is not None and field.holds in ("flags", "counts")
            arrays.append((name, tensors.plan(name, value, scalar, flags)))
        else:
            stated[name] = read_choice(name, descriptor, value) if descriptor.enum_type else value
    names = stated.pop("group_names", None)
    if "weights" in stated:
        stated["weights"] = tuple(stated["weights"])
    if "signed_time_axis" in stated:
        _require_unset(stated, "time_axis", "signed_time_axis")
        stated["time_axis"] = stated.pop("signed_time_axis")

    def read(payload: memoryview) -> tuple[Inputs, Array | None]:
        given = stated.copy()
        for name, read_array in arrays:
            given[name] = read_array(payload)
        lengths = given.pop("lengths", None)
        if (sparse := given.pop("sparse_final_values", None)) is not None:
            _require_unset(given, "final_values", "sparse_final_values")
            given["final_values"] = _dense(sparse, given.get("truncated"))
        if names:
            _require_unset(given, "groups", "group_names")
            given["groups"] = _named_groups(names, given, lengths)
        return inputs(**given), lengths

    return read


def _require_unset(given: dict[str, Any], field: str, alternative: str) -> None:
    if field in given:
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


def _named_groups(names: Sequence[str], given: dict[str, Any], lengths: Array | None) -> Array:
    shape, axis = [len(names)], given.get("time_axis", 0)
    if lengths is not None:
        shape = [lengths.size]
    elif "rewards" in given and -given["rewards"].ndim <= axis < given["rewards"].ndim:
        shape = [*given["rewards"].shape]
        del shape[axis]
    if len(names) != math.prod(shape):
        raise InvalidRolloutError(
            "group_names", f"has {len(names)} names for {math.prod(shape)} trajectories"
        )
    return np.fromiter(names, object).reshape(shape)
