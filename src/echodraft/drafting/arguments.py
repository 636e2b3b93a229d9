"""Read a caller's numpy and torch values as the Python values that they stand for."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_scalar(value: Any) -> Any:
    """The item of a numpy scalar, or of an array or tensor with no dimensions. Else `value`.

    A fixed-width number would overflow in our arithmetic, and a tensor hashes by its identity.
    """
    if getattr(value, "ndim", None) != 0 or getattr(value, "is_meta", False):
        return value
    return value.item()


def as_array(name: str, values: object) -> NDArray[Any]:
    """`values` on the host. Tensors may be on any device, need gradients, or stand in lists."""
    try:
        return np.asarray(_without_tensors(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from None


def _without_tensors(values: Any) -> Any:
    if isinstance(values, list | tuple):
        if set(map(type, values)) <= {int, float}:
            return values
        # As items, because numpy makes floats of a list that mixes uint64 with signed integers.
        return [_without_tensors(as_scalar(value)) for value in values]
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(values, torch.Tensor):
        return values
    tensor = values.detach().cpu()
    # numpy has neither bfloat16 nor the 8-bit floats.
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)
