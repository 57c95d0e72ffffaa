"""Keeps leases, and the scratch states that belong to them.

A coordinator holds a lease on each node for the length of one command. Whatever the command makes stays in
memory under that lease, and vanishes with it unless it is kept.
"""

import math
import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from splitaudit_common.errors import InputError, NodeError, OutageError
from splitaudit_common.evidence.answers import Fact
from splitaudit_common.states.provenance import Event
from splitaudit_common.states.state import State
from splitaudit_common.states.tensors import AnyTensor

MOST_LEASES = 8
# A lease keeps this many stored states in memory: enough for a verification, and no more.
REMEMBERED = 4


@dataclass(frozen=True, eq=False)
class Scratch:
    """Holds a state that is only in memory, with what the log will say of it if it is kept."""

    state: State
    event: Event
    parent: str = ""
    fact: Fact | None = None
    note: str = ""
    optimiser: dict[str, AnyTensor] | None = None
    relearnt: bool = False  # It was taught erased samples, as a test.

    @property
    def tensors(self) -> dict[int, AnyTensor]:
        tensors = (*self.state.tensors.values(), *(self.optimiser or {}).values())
        return {id(tensor): tensor for tensor in tensors}


@dataclass
class Lease:
    """A lease is all that a node holds in memory for one command."""

    nonce: str
    most_mib: float = math.inf
    states: dict[str, Scratch] = field(default_factory=dict)
    loaded: dict[str, State] = field(default_factory=dict)  # These stored states were read lately.
    # An edge notes here the hashes of the samples that a list of records or an edge stands for.
    named_samples: dict[str, Any] = field(default_factory=dict)
    trials: dict[str, Any] = field(default_factory=dict)  # An edge keeps a dry run's exclusions here.
    gradients: dict[Hashable, Any] = field(default_factory=dict)  # The server sums a method's gradients here.
    sums: dict[Hashable, Any] = field(default_factory=dict)  # The server has each edge's latest sums here.
    rounds: dict[Hashable, Any] = field(default_factory=dict)  # Edges that train together meet here.
    saw_data: bool = False  # Once this is set, the edge takes in no changed files until the lease ends.

    def __post_init__(self) -> None:
        self._users: Counter[int] = Counter()  # States share tensors, whose bytes count only once.
        self._bytes, self._lock = 0, threading.Lock()

    def add(self, scratch: Scratch) -> str:
        if scratch.fact and (known := self.states.get(scratch.state.id)) and known.event == "import":
            self.remove(scratch.state.id)  # The log should say how it was made, not that it was imported.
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
        """Refuses a state that relearnt erased data. It may be measured, but not stored, sent or used."""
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
    """Tracks the leases that are open on a node.

    A coordinator that comes back after an outage takes its leases over from its dead connection.
    """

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
        """Holds the one exclusive lease, under which a coordinator may change what is served."""
        with self._changed:
            # Wait a moment, since the last holder's call may be ending just now.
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
        """Ends every other lease, so that no command stores a state that it read before a purge."""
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
