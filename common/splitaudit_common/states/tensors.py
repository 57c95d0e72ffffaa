"""Lets the same code hash, store and send a torch tensor or a NumPy array, without importing torch.

An edge on ONNX Runtime has only arrays. Neither direction of the conversion copies a tensor that is on the
CPU.
"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from splitaudit_common.evidence.manifest import TensorEntry

if TYPE_CHECKING:
    from torch import Tensor

Array = NDArray[Any]
AnyTensor = Any  # This is a tensor or an array, as the node's runtime has it.


def array_type(name: str) -> np.dtype[Any]:
    """Returns the type of this name. NumPy lacks bfloat16, so a record with one field carries its bits."""
    return np.dtype([(name, "<i2")] if name == "bfloat16" else name)


def bytes_of(entries: Iterable[TensorEntry]) -> int:
    return sum(math.prod(entry.shape) * array_type(entry.dtype).itemsize for entry in entries)


def dtype_name(tensor: AnyTensor) -> str:
    names = getattr(tensor.dtype, "names", None)
    return str(names[0] if names else tensor.dtype).removeprefix("torch.")


def as_array(tensor: AnyTensor) -> Array:
    if isinstance(tensor, np.ndarray):
        return tensor
    if dtype_name(tensor) == "bfloat16":
        import torch

        return as_array(tensor.detach().view(torch.int16)).view(array_type("bfloat16"))
    return np.asarray(tensor.numpy(force=True))


def as_numbers(tensor: AnyTensor) -> Array:
    """Is like `as_array`, but widens bfloat16 so that NumPy can compute with it."""
    return as_array(as_torch(tensor).float() if dtype_name(tensor) == "bfloat16" else tensor)


def as_torch(tensor: AnyTensor) -> "Tensor":
    import torch

    if isinstance(tensor, torch.Tensor):
        return tensor
    if tensor.dtype.names:
        return torch.from_numpy(tensor.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(tensor)


def raw_bytes(tensor: AnyTensor) -> memoryview:
    """Returns the tensor's bytes in row-major order, whatever its device and memory layout."""
    return np.ascontiguousarray(as_array(tensor)).reshape(-1).view(np.uint8).data


def close(first: AnyTensor, second: AnyTensor, tolerance: float = 1e-3) -> bool:
    """Returns whether two tensors are equal but for rounding, as results from two machines or layouts are."""
    ours, theirs = (as_numbers(tensor).astype(np.float64) for tensor in (first, second))
    if ours.shape != theirs.shape:
        return False
    with np.errstate(invalid="ignore"):
        return not ours.size or bool(np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max() + 1e-7)


def sample_array(shape: tuple[int, ...]) -> Array:
    """Returns random values that are the same everywhere, since NumPy keeps RandomState's stream fixed."""
    return np.asarray(np.random.RandomState(0).standard_normal(shape), np.float32)
