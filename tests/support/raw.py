"""Requests built with the generated code alone, as a client in another language would."""

import re

import numpy as np

from advantaged.v1 import advantage_pb2 as pb

_DTYPES = {
    "float32": pb.DTYPE_FLOAT32,
    "float64": pb.DTYPE_FLOAT64,
    "float16": pb.DTYPE_FLOAT16,
    "int32": pb.DTYPE_INT32,
    "int64": pb.DTYPE_INT64,
    "uint8": pb.DTYPE_UINT8,
    "bool": pb.DTYPE_UINT8,
}


def tensor(value):
    array = np.asarray(value)
    return pb.Tensor(dtype=_DTYPES[array.dtype.name], shape=array.shape, data=array.tobytes())


def array(message):
    if message.numbers:
        return np.reshape(message.numbers, message.shape)
    name = next(name for name, code in _DTYPES.items() if code == message.dtype)
    return np.frombuffer(message.data, name).reshape(message.shape)


def rollout_message(rollout):
    fields = {}
    for name in rollout.__dataclass_fields__:
        value = getattr(rollout, name)
        if value is None or name == "time_axis":
            continue
        if name == "autoreset":
            fields[name] = f"AUTORESET_{value.upper()}"
        elif np.asarray(value).dtype.kind == "U":
            fields["group_names"] = np.ravel(value).tolist()
        else:
            fields[name] = tensor(value)
    return pb.Rollout(time_axis=rollout.time_axis, **fields)


def estimator_message(name, settings):
    kind = re.sub(r"(?<=.)(?=[A-Z][a-z])", "_", name).lower()
    fields = {
        f"{field}_array" if np.ndim(value) else field: tensor(value) if np.ndim(value) else value
        for field, value in settings.items()
    }
    return pb.Estimator(**{kind: fields})


def request(rollout, estimator, kind=pb.ComputeRequest, **fields):
    settings = estimator_message(type(estimator).__name__, estimator.settings)
    return kind(rollout=rollout_message(rollout), estimator=settings, **fields)


class Result:
    def __init__(self, message):
        self.advantages, self.returns = array(message.advantages), array(message.returns)
        self.mask = array(message.mask).astype(bool)
        self.moments = message.moments
