"""Limits how many cores one thread's computation may use."""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from splitaudit_common.states.tensors import AnyTensor

SMALL_BYTES = 64 << 10
# OpenMP's own setting holds for one thread. torch.set_num_threads would also slow the jobs beside it.
_set_threads = getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", lambda _: None)


@contextmanager
def at_most(cores: int) -> Iterator[None]:
    usual = torch.get_num_threads()
    _set_threads(max(1, min(cores, usual)))
    try:
        yield
    finally:
        _set_threads(usual)


def one_core() -> AbstractContextManager[None]:
    """Computes on one core, since waking helper threads for each layer costs more than a small input."""
    return at_most(1)


def cores_for(inputs: AnyTensor) -> AbstractContextManager[None]:
    return one_core() if inputs.nbytes <= SMALL_BYTES else nullcontext()


def shared_if(beside_the_other_side: bool) -> AbstractContextManager[None]:
    """Uses half the cores if both sides compute on one machine, which is faster than competing for all."""
    return at_most(torch.get_num_threads() // 2) if beside_the_other_side else nullcontext()
