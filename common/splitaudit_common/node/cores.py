"""Keeps a small computation on the thread that asked for it."""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

SMALL_BYTES = 64 << 10
# OpenMP's own setting holds for one thread. torch.set_num_threads would also slow the jobs beside it.
_set_threads = getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", lambda _: None)


@contextmanager
def one_core() -> Iterator[None]:
    """Waking a helper thread for each layer takes longer than one image's arithmetic."""
    usual = torch.get_num_threads()
    _set_threads(1)
    try:
        yield
    finally:
        _set_threads(usual)


def cores_for(inputs: torch.Tensor) -> AbstractContextManager[None]:
    return one_core() if inputs.nbytes <= SMALL_BYTES else nullcontext()
