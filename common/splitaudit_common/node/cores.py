"""How many cores one thread's computation may use."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from urllib.parse import unquote

import torch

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
    """Waking a helper thread for each layer takes longer than one image's arithmetic."""
    return at_most(1)


def cores_for(inputs: torch.Tensor) -> AbstractContextManager[None]:
    return one_core() if inputs.nbytes <= SMALL_BYTES else nullcontext()


def is_on_this_machine(address: str) -> bool:
    """A node's address, or gRPC's name for a peer."""
    return bool(
        re.match(r"(ipv[46]:)?(127\.[\d.]+|localhost|\[::1]|\[::ffff:127\.[\d.]+]):", unquote(address))
    )


def shared_if(beside_the_other_side: bool) -> AbstractContextManager[None]:
    """While both sides compute at once, each is faster on half of the cores than it is competing for all."""
    return at_most(torch.get_num_threads() // 2) if beside_the_other_side else nullcontext()
