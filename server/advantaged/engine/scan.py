"""The reverse scan x_t = b_t + c_t x_{t+1}, under every recursive estimator.

All its forms only multiply and add. None divides by a cumulative discount, which underflows, or
subtracts across an episode end, which loses precision: where c is 0, exactly nothing passes.
"""

import numpy as np

from advantaged.model.arrays import Array

_WIDE_COLUMNS = 1024  # From here on, a row is worth a NumPy call of its own.
_SMALL_STEPS = 16384  # Up to here, calls cost more than arithmetic.
_TILE_STEPS = 131072  # A tile and its working copies stay in cache.
_BLOCK_ROWS = 8


def scan(b: Array, c: Array) -> Array:
    """Overwrite `b` with x and return it. Both are contiguous [T, N], and x_T is 0."""
    length, width = b.shape
    if length and (width >= _WIDE_COLUMNS or length <= 4):
        _by_rows(b, c)
        return b
    stop = length
    while stop:
        if stop < length:
            b[stop - 1] += c[stop - 1] * b[stop]
        if stop * width <= _SMALL_STEPS:
            _by_doubling(b[:stop], c[:stop])
            break
        rows = min(_TILE_STEPS // width, stop)
        start = stop - (rows - rows % _BLOCK_ROWS)
        _by_blocks(b[start:stop], c[start:stop])
        stop = start
    return b


def widest_with_same_bits(length: int) -> int:
    """Up to this width, a column's result does not depend on how many others are beside it."""
    return min(_SMALL_STEPS // length, _WIDE_COLUMNS - 1)


def _by_rows(b: Array, c: Array) -> None:
    later = b[-1]
    carried = np.empty_like(later)
    for row, decay in zip(b[-2::-1], c[-2::-1], strict=True):
        later = np.add(row, np.multiply(decay, later, carried), row)


def _by_doubling(b: Array, c: Array) -> None:
    """After round k, each step holds its next 2^k terms."""
    reach = b.shape[1]
    b, c = b.reshape(-1), c.reshape(-1)[:-reach]
    while reach < b.size:
        head = b[:-reach]
        head += c * b[reach:]
        if 2 * reach < b.size:
            c = c[:-reach] * c[reach:]
        reach *= 2


def _by_blocks(b: Array, c: Array) -> None:
    """Scan all blocks side by side, scan their first rows, then add what enters each block."""
    width = b.shape[1]
    row = np.dtype((np.void, width * b.itemsize))
    blocks = b.view(row).reshape(-1, _BLOCK_ROWS)
    sums = blocks.T.copy().view(b.dtype)
    decays = c.view(row).reshape(-1, _BLOCK_ROWS).T.copy().view(b.dtype)
    _by_rows(sums, decays)
    later = decays[-1]
    for decay in decays[-2::-1]:
        later = np.multiply(decay, later, decay)
    entering = np.zeros(sums.shape[1] + width, b.dtype)
    entering[:-width] = sums[0]
    scan(entering[:-width].reshape(-1, width), decays[0].reshape(-1, width))
    decays *= entering[width:]
    sums += decays
    blocks[...] = sums.view(row).T


def window_sums(b: Array, c: Array, n: int, last: Array) -> Array:
    """The first `n` terms of the scan at each step, the nth taken from `last`, in log n rounds.

    Where c is 0, `last` must equal `b`. All three arrays are overwritten.
    """
    b += 0 * last  # An entry that no window ends on must be finite all the same.
    if n > len(b):
        return scan(b, c)
    # `b` holds windows of `span` terms and `c` the decay across each. They go in front of `total`.
    total, span = last, 1
    while span < n:
        if (n - 1) & span:
            later = c[:-span] * total[span:]
            total[...] = b
            total[:-span] += later
        if 2 * span < n:
            b[:-span] += c[:-span] * b[span:]
            c[:-span] = c[:-span] * c[span:]
        span *= 2
    return total
