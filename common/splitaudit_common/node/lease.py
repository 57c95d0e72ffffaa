"""Scratch states, which belong to one coordinator's lease and vanish with it."""

import math
import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from splitaudit_common.errors import InputError, NodeError, OutageError
from splitaudit_common.evidence.answers import Fact
from splitaudit_common.states.provenance import Event
from splitaudit_common.states.state import State

MOST_LEASES = 8
REMEMBERED = 4  # a before, an after and a reference, but not every epoch of a training run


@dataclass(frozen=True, eq=False)
class Scratch:
    """A state, with what the log will say of it if it is kept."""

    state: State
    event: Event
    parent: str = ""
    fact: Fact | None = None
    note: str = ""
    optimiser: dict[str, Tensor] | None = None
    relearnt: bool = False  # it was taught erased samples, as a test

    @property
    def tensors(self) -> dict[int, Tensor]:
        return {id(each): each for each in (*self.state.tensors.values(), *(self.optimiser or {}).values())}


@dataclass
class Lease:
    nonce: str
    most_mib: float = math.inf
    states: dict[str, Scratch] = field(default_factory=dict)
    loaded: dict[str, State] = field(default_factory=dict)  # stored states that were read lately
    record_lists: dict[str, Any] = field(default_factory=dict)  # on an edge: hashes, by the list's digest
    trials: dict[str, Any] = field(default_factory=dict)  # on an edge: the exclusions of a dry run
    gradients: dict[Hashable, Any] = field(default_factory=dict)  # on the server: a method's sums
    rounds: dict[Hashable, Any] = field(default_factory=dict)  # on the server: edges that train together
    saw_data: bool = False  # on an edge, which then takes in no changed files until the lease ends

    def __post_init__(self) -> None:
        self._users: Counter[int] = Counter()  # by tensor, since states share most of theirs
        self._bytes, self._lock = 0, threading.Lock()

    def add(self, scratch: Scratch) -> str:
        if scratch.fact and (known := self.states.get(scratch.state.id)) and known.event == "import":
            self.remove(scratch.state.id)  # the log is to say how it was made
        with self._lock:
            if scratch.state.id not in self.states:
                tensors = scratch.tensors
                size = self._bytes + sum(t.nbytes for key, t in tensors.items() if key not in self._users)
                if size > self.most_mib * 2**20:
                    raise NodeError(
                        f"this command's states would take over {self.most_mib} MiB of its memory. "
                        "Ask for less at once, or raise limits.scratch_mib in its node.toml."
                    )
                self._users.update(tensors.keys())
                self.states[scratch.state.id], self._bytes = scratch, size
        return scratch.state.id

    def refuse_relearnt(self, *states: str) -> None:
        """Such a state may be measured, but is never stored, sent or built on."""
        if any(state in self.states and self.states[state].relearnt for state in states):
            raise InputError("that state has relearnt erased data for a test, and may only be measured")

    def remove(self, state: str) -> None:
        with self._lock:
            for key, tensor in self.states.pop(state).tensors.items():
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key]
                    self._bytes -= tensor.nbytes

    def remember(self, state: State) -> None:
        with self._lock:
            self.loaded = dict([*self.loaded.items(), (state.id, state)][-REMEMBERED:])


class Leases:
    """A coordinator that comes back after an outage takes its leases over from its dead connection."""

    def __init__(self, most_mib: float = math.inf) -> None:
        self._most_mib = most_mib
        self._open: dict[str, Lease] = {}
        self._exclusive: Lease | None = None
        self._changed = threading.Condition()

    @contextmanager
    def hold(self, nonce: str) -> Iterator[Lease]:
        with self._changed:
            if not 32 <= len(nonce) <= 128:
                raise InputError("a lease needs an id of 32 to 128 characters")
            if len(self._open.keys() - {nonce}) >= MOST_LEASES:
                raise NodeError(f"{MOST_LEASES} coordinators are already at work, which is the limit")
            self._open[nonce] = lease = Lease(nonce, self._most_mib)
        try:
            yield lease
        finally:
            with self._changed:
                if self._open.get(nonce) is lease:
                    del self._open[nonce]

    @contextmanager
    def hold_alone(self, nonce: str) -> Iterator[Lease]:
        with self._changed:
            # A moment's wait, since the last holder's call may be ending just now.
            if not self._changed.wait_for(lambda: not self._exclusive or self._exclusive.nonce == nonce, 2):
                raise NodeError(
                    "another coordinator is changing what is served; try again when it has finished"
                )
            self._exclusive = lease = Lease(nonce)
        try:
            yield lease
        finally:
            with self._changed:
                if self._exclusive is lease:
                    self._exclusive = None
                    self._changed.notify_all()

    def end_others(self, nonce: str) -> None:
        """So that no command goes on to store a state that it took into memory before a purge."""
        with self._changed:
            self._open = {key: lease for key, lease in self._open.items() if key == nonce}

    def __iter__(self) -> Iterator[Lease]:
        with self._changed:
            return iter(list(self._open.values()))

    def __len__(self) -> int:
        return len(self._open) + bool(self._exclusive)

    def __getitem__(self, nonce: str) -> Lease:
        lease = self._open.get(nonce)
        if lease is None:
            raise OutageError("the lease has ended, as it does when a node restarts; run the command again")
        return lease
