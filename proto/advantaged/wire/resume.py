"""The bytes of `resume_state`, which only servers read: a chunk count, a mode and filler flags."""

import math
import struct

import numpy as np

from advantaged.model import InvalidRolloutError
from advantaged.model.arrays import Array

_HEAD = struct.Struct("<QB")
_MODES = (None, "same_step", "next_step")


def write_resume_state(chunks: int, autoreset: str | None, filler: Array | None) -> bytes:
    head = _HEAD.pack(chunks, _MODES.index(autoreset))
    return head if filler is None else head + np.packbits(filler).tobytes()


def read_resume_state(
    state: bytes, batch_shape: tuple[int, ...]
) -> tuple[int, str | None, Array | None]:
    if not state:
        return 0, None, None
    trajectories = math.prod(batch_shape)
    if len(state) >= _HEAD.size:
        (chunks, mode), bits = _HEAD.unpack_from(state), state[_HEAD.size :]
        if chunks < 2**62 and mode < 2 and not bits:
            return chunks, _MODES[mode], None
        if chunks < 2**62 and mode == 2 and len(bits) == (trajectories + 7) // 8:
            filler = np.unpackbits(np.frombuffer(bits, np.uint8), count=trajectories)
            return chunks, _MODES[mode], filler.view(bool)
    raise InvalidRolloutError("resume_state", "is not one that a server sent for this batch_shape")
