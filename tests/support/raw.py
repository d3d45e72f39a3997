"""Requests built with the generated code alone, as a client in another language would."""

import dataclasses
import re
from types import SimpleNamespace

import numpy as np

from advantaged.v1 import advantage_pb2 as pb
from tests.support.definitions.groups import GROUPED
from tests.support.definitions.responses import result_shape, turns
from tests.support.reference import STATISTICS

FIRST_NEW_FIELD = 16
"""Release 0.1.0 knows no field with this number or a higher one."""

_DTYPES = {
    "float32": pb.DTYPE_FLOAT32,
    "float64": pb.DTYPE_FLOAT64,
    "float16": pb.DTYPE_FLOAT16,
    "int32": pb.DTYPE_INT32,
    "int64": pb.DTYPE_INT64,
    "uint8": pb.DTYPE_UINT8,
    "bool": pb.DTYPE_UINT8,
}
_DEFAULTS = {"baseline": "mean", "eps": 1e-6, "drop_ties": False}


def tensor(value):
    array = np.asarray(value)
    return pb.Tensor(dtype=_DTYPES[array.dtype.name], shape=array.shape, data=array.tobytes())


def array(message, payload=b""):
    shape, size = tuple(message.shape), int(np.prod(message.shape))
    if message.numbers:
        return np.reshape(message.numbers, shape)
    data = payload[message.payload_offset :] if message.HasField("payload_offset") else message.data
    if message.dtype == pb.DTYPE_BITS:
        bits = np.unpackbits(np.frombuffer(data, np.uint8), count=size, bitorder="little")
        return bits.reshape(shape)
    name = next((name for name, code in _DTYPES.items() if code == message.dtype), "float64")
    return np.frombuffer(data, name, size).reshape(shape)


def _groups(ids):
    ids = np.asarray(ids)
    if ids.dtype.kind == "U" and ids.size:
        return {"group_names": ids.ravel().tolist()}
    return {"groups": tensor(ids.astype(int))}


def rollout_message(rollout):
    fields = {}
    for field in dataclasses.fields(rollout):
        name, value = field.name, getattr(rollout, field.name)
        if value is None:
            continue
        if name == "time_axis":
            fields["signed_time_axis" if value < 0 else name] = value
        elif name in ("autoreset", "masked_rewards"):
            fields[name] = f"{name}_{value}".upper()
        else:
            fields |= _groups(value) if name == "groups" else {name: tensor(value)}
    return pb.Rollout(**fields)


def estimator_message(name, settings):
    kind = re.sub(r"(?<=.)(?=[A-Z][a-z])", "_", name).lower()
    fields = {}
    for field, value in settings.items():
        if np.ndim(value):
            fields[f"{field}_array"] = tensor(value)
        elif value is None or value == _DEFAULTS.get(field):
            continue
        elif isinstance(value, str):
            fields[field if field == "baseline" else f"{field}_option"] = f"{field}_{value}".upper()
        else:
            fields[field] = value
    return pb.Estimator(**{kind: fields})


def _settings(estimator):
    return {field.name: getattr(estimator, field.name) for field in dataclasses.fields(estimator)}


def is_new(message):
    """Whether it sets a field that release 0.1.0 does not know."""
    return any(
        field.number >= FIRST_NEW_FIELD or (field.message_type and is_new(value))
        for field, value in message.ListFields()
    )


def request(batch, estimator, kind=pb.ComputeRequest, **fields):
    """`batch` is a Rollout, or a dict of the arguments of `from_responses`."""
    settings = _settings(estimator)
    if isinstance(batch, dict):
        steps = [places for row in _steps(batch, estimator) for places in row]
        for name, value in settings.items():
            if np.ndim(value):
                settings[name] = _firsts(np.broadcast_to(value, result_shape(batch)), steps)
    message = kind(estimator=estimator_message(type(estimator).__name__, settings), **fields)
    if isinstance(batch, dict):
        message.responses.CopyFrom(_responses_message(batch, estimator))
    else:
        rollout = rollout_message(batch)
        strict = is_new(rollout) or is_new(message)
        (message.strict_rollout if strict else message.rollout).CopyFrom(rollout)
    return message


def chunk_request(rollout):
    message = rollout_message(rollout)
    return pb.ContinueRolloutRequest(**{"strict_chunk" if is_new(message) else "chunk": message})


def _steps(given, estimator):
    """For each row, the tokens of each of its steps."""
    rows = [turns(given, row) for row in range(result_shape(given)[0])]
    if isinstance(estimator, GROUPED):
        return [[[at for places in row for at in places]] for row in rows]
    return rows


def _firsts(numbers, steps):
    numbers = np.asarray(numbers)
    return np.array([numbers[places[0]] for places in steps], numbers.dtype)


def _responses_message(given, estimator):
    rows = _steps(given, estimator)
    steps = [places for row in rows for places in row]

    def sums(name, dtype):
        numbers = np.asarray(given[name], dtype)
        return np.array([sum(numbers[at] for at in places) for places in steps], dtype)

    tensors = {n: given[n] for n in ("scores", "truncated", "last_values") if n in given}
    tensors["tokens"] = np.array([len(places) for places in steps], int)
    if not isinstance(estimator, GROUPED):
        tensors["lengths"] = np.array([len(row) for row in rows], int)
        if "values" in given:
            tensors["values"] = _firsts(given["values"], steps)
        else:
            tensors["token_rewards"] = np.zeros(len(steps))
    if "token_rewards" in given:
        tensors["token_rewards"] = sums("token_rewards", float)
    if "loss_mask" in given:
        tensors["trained_tokens"] = sums("loss_mask", int)
    if "trajectories" in given:
        tensors["trajectories"] = np.unique(given["trajectories"], return_inverse=True)[1]
    parts = [np.asarray(given[n]) for n in ("scores", "weights", "token_rewards") if n in given]
    narrow = any(part.dtype == np.float32 for part in parts)
    return pb.Responses(
        **{name: tensor(value) for name, value in tensors.items()},
        **_groups(given["groups"]) if "groups" in given else {},
        weights=np.asarray(given.get("weights", []), float).tolist(),
        skip_nan=given.get("skip_nan", False),
        float32_scores=narrow,
        float32_results=narrow,
    )


class Result:
    def __init__(self, message):
        self.advantages, self.returns = array(message.advantages), array(message.returns)
        self.mask = array(message.mask).astype(bool)
        self.moments, self.groups = message.moments, None
        if message.HasField("groups"):
            statistics = {name: array(getattr(message.groups, name)) for name in STATISTICS}
            self.groups = SimpleNamespace(**statistics)


def compute(stub, batch, estimator, normalize=False):
    """The result of a unary call; for responses, spread back over the tokens."""
    result = Result(stub.Compute(request(batch, estimator, normalize=normalize)).result)
    if isinstance(batch, dict):
        shape = result_shape(batch)
        trained = np.asarray(batch.get("loss_mask", np.ones(shape)), bool)
        steps = [places for row in _steps(batch, estimator) for places in row]
        for name in ("advantages", "returns", "mask"):
            spread = np.zeros(shape, getattr(result, name).dtype)
            for places, number in zip(steps, getattr(result, name), strict=True):
                for at in places:
                    spread[at] = number * trained[at]
            setattr(result, name, spread)
    return result
