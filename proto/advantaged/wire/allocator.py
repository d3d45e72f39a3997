"""Keeping message buffers warm."""

import numpy as np


def reuse_large_buffers() -> None:
    """Make glibc keep freed blocks of a few MiB, as it does once it has seen a larger one freed.

    Otherwise each message pays page faults for its buffers, which costs more than the maths. The
    block is never touched, and other allocators ignore it.
    """
    np.empty(30 << 20, np.uint8)
