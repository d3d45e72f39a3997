"""Estimator settings on the wire.

An estimator's message has its class's name, and a setting has its field's name. Where a number may
also be an array or a word, those go in fields that end in `_array` and `_option`.
"""

from typing import Any

from advantaged.model import Estimator, InvalidRolloutError
from advantaged.model.batch import Batch
from advantaged.model.estimators import ESTIMATORS
from advantaged.model.responses import PackedResponses
from advantaged.v1 import advantage_pb2 as pb
from advantaged.wire.choices import read_choice, write_choice
from advantaged.wire.frames import Fields, Plan
from advantaged.wire.tensors import TensorReader, TensorWriter

_BY_NAME = {kind.__name__.lower(): kind for kind in ESTIMATORS}
_MESSAGES: dict[type[Estimator], Any] = {
    _BY_NAME[field.name.replace("_", "")]: field for field in pb.Estimator.DESCRIPTOR.fields
}
KINDS: dict[str, type[Estimator]] = {field.name: kind for kind, field in _MESSAGES.items()}


def write_estimator(batch: Batch, tensors: TensorWriter) -> Fields:
    """A setting that has its default is left out, so that a server need not know it."""
    kind = type(batch.estimator)
    settings: list[tuple[str, object]] = []
    for name, value in batch.estimator.settings.items():
        if name in batch.estimator.arrays:
            settings.append((f"{name}_array", tensors.write(_setting_array(batch, name))))
        elif value == getattr(kind, name):
            continue
        elif isinstance(value, str):
            is_enum = _MESSAGES[kind].message_type.fields_by_name[name].enum_type
            settings.append((name if is_enum else f"{name}_option", write_choice(name, value)))
        else:
            settings.append((name, value))
    return Fields([(_MESSAGES[kind].name, Fields(settings))])


def _setting_array(batch: Batch, name: str) -> Any:
    if name in batch.per_step:
        return batch.per_step[name]
    per_trajectory = batch.per_trajectory[name]
    if batch.lengths is None:
        return per_trajectory[None]
    if batch.inputs is PackedResponses:
        return per_trajectory[:, None]
    return batch.spread(per_trajectory)


def plan_estimator(message: pb.Estimator, tensors: TensorReader) -> Plan[Estimator]:
    kind = message.WhichOneof("kind")
    if kind is None:
        raise InvalidRolloutError("estimator", f"is missing; set one of {[*KINDS]}")
    settings: dict[str, Any] = {}
    arrays = {}
    for field, value in getattr(message, kind).ListFields():
        name = field.name.removesuffix("_array").removesuffix("_option")
        if name in settings:
            raise InvalidRolloutError(name, f"is set together with {field.name}; set one")
        if isinstance(value, pb.Tensor):
            arrays[name] = tensors.plan(name, value, scalar=True)
        else:
            settings[name] = read_choice(name, field, value) if field.enum_type else value
    if arrays:
        return lambda payload: KINDS[kind](
            **settings, **{name: read(payload) for name, read in arrays.items()}
        )
    estimator = KINDS[kind](**settings)
    return lambda _: estimator
