"""Checks of shapes, dtypes and strides."""

from collections.abc import Sequence
from operator import index

import numpy as np
from numpy.typing import DTypeLike

Shape = int | Sequence[int]


def checked_shape(shape: Shape) -> tuple[int, ...]:
    """Return an element count or a sequence of extents as a tuple of extents."""
    try:
        extents = (index(shape),) if isinstance(shape, (int, np.integer)) else tuple(map(index, shape))
    except TypeError:
        raise TypeError(f"a shape is an integer or a sequence of integers, unlike {shape!r}") from None
    if extents and min(extents) < 0:
        raise ValueError(f"a shape cannot be negative: {shape!r}")
    return extents


def checked_itemsize(dtype: DTypeLike) -> int:
    """Return the bytes in an element of `dtype`, if that is a number that a GPU can hold."""
    checked = np.dtype(dtype)
    if not checked.isnative or not np.can_cast(checked, np.complex128):
        raise TypeError(f"a buffer holds booleans or numbers in native byte order, not {checked}")
    return checked.itemsize


def is_contiguous(shape: Sequence[int], strides: Sequence[int] | None) -> bool:
    """Return whether strides, counted in elements, lay the elements out in C order without gaps."""
    if strides is None or 0 in shape:
        return True
    expected = 1
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent > 1 and stride != expected:
            return False
        expected *= extent
    return True
