"""NVFP4's tensor scales, which compressed-tensors stores as divisors."""

from collections.abc import Sequence

import numpy as np


def inverse(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", over="ignore"):
        return np.float32(1) / values


def restore(inverted: np.ndarray, original: Sequence[float] | np.ndarray) -> np.ndarray:
    """The flat numbers whose inverse is `inverted`.

    Inverting twice changes one float32 in six, so `original` counts wherever it is still right.
    """
    inverted, original = inverted.ravel(), np.asarray(original, np.float32)
    still_right = np.array_equal(inverse(original), inverted)
    return original if still_right else inverse(inverted)
