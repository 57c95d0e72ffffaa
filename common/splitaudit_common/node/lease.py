"""Scratch states, which belong to one coordinator's lease and vanish with it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.answers import Fact
from splitaudit_common.states.provenance import Event
from splitaudit_common.states.state import State

MOST_LEASES = 8


@dataclass(frozen=True, eq=False)
class Scratch:
    """A state, with what the log will say of it if it is kept."""

    state: State
    event: Event
    parent: str = ""
    fact: Fact | None = None
    note: str = ""
    optimiser: dict[str, Tensor] | None = None


@dataclass
class Lease:
    nonce: str
    states: dict[str, Scratch] = field(default_factory=dict)
    record_lists: dict[str, Any] = field(default_factory=dict)  # on an edge: masks, by their digest

    def add(self, scratch: Scratch) -> str:
        self.states.setdefault(scratch.state.id, scratch)
        return scratch.state.id


class Leases:
    def __init__(self) -> None:
        self._open: dict[str, Lease] = {}
        self._lock = threading.Lock()

    @contextmanager
    def hold(self, nonce: str) -> Iterator[Lease]:
        with self._lock:
            if nonce in self._open or not 32 <= len(nonce) <= 128:
                raise InputError("a lease needs a fresh id of 32 to 128 characters")
            if len(self._open) >= MOST_LEASES:
                raise NodeError(f"{MOST_LEASES} coordinators are already at work, which is the limit")
            self._open[nonce] = lease = Lease(nonce)
        try:
            yield lease
        finally:
            del self._open[nonce]

    def __getitem__(self, nonce: str) -> Lease:
        lease = self._open.get(nonce)
        if lease is None:
            raise NodeError("the lease has ended, as it does when a node restarts; run the command again")
        return lease
