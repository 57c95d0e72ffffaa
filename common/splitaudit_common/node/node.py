"""A node keeps a store of states, a log of how they were made, and the versions that it serves."""

import copy
import logging
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

import numpy as np

from splitaudit_common.config import SERVER, NodeConfig
from splitaudit_common.documents import Document, parse
from splitaudit_common.errors import InputError, IntegrityError, NodeError, short
from splitaudit_common.evidence.answers import Answer, Measurement, Served
from splitaudit_common.evidence.questions import Initialise, Unseeded
from splitaudit_common.evidence.version import LOG_FILE, Version
from splitaudit_common.files import write_atomically
from splitaudit_common.node.lease import Lease, Scratch
from splitaudit_common.runtimes.runtime import Runtime, ServedModel
from splitaudit_common.states.provenance import ProvenanceLog
from splitaudit_common.states.state import State, adopted, check_fits
from splitaudit_common.states.store import Store
from splitaudit_common.states.tensors import AnyTensor, close

if TYPE_CHECKING:
    from splitaudit_common.models.half import Half

logger = logging.getLogger("splitaudit")


class _Pointer(Document):
    """Holds the content of live.json, which names the versions to serve after a restart."""

    format: Literal[1]
    versions: tuple[Version, ...]  # The live version comes first.


class Node:
    """Holds one side's states, log and serving modules. It knows nothing of gRPC."""

    def __init__(self, config: NodeConfig, runtime: Runtime) -> None:
        self.config, self.name, self.runtime = config, config.name, runtime
        # This is the name under which a version lists this node's state.
        self._part = SERVER if config.role == "server" else config.name
        self.store = Store(config.store, config.limits.store_mib, runtime.library)
        self.log = ProvenanceLog(config.store / LOG_FILE)
        self._pointer = config.store / "live.json"
        self._changing = threading.RLock()
        # The key is the classes that a runtime has beyond those of node.toml.
        self._runtimes: dict[tuple[str, ...], Runtime] = {(): runtime}
        self._sample_outputs: dict[str, tuple[float, ...]] = {}
        self.seed_answers: dict[Initialise | Unseeded, Answer] = {}
        # This is replaced whole and never changed, so that readers need no lock.
        self.served: dict[str, ServedModel] = {}
        if self._pointer.exists():
            pointer = parse(_Pointer, self._pointer.read_bytes(), self._pointer, IntegrityError)
            self.served = self._load(pointer.versions)

    @property
    def live(self) -> ServedModel:
        for served in self.served.values():
            return served
        raise NodeError("it serves no version; roll one out")

    @property
    def serving(self) -> set[str]:
        """Returns the ids of the states, on either side, of the versions that it serves."""
        return {state for served in self.served.values() for state in served.version.states}

    @property
    def platform(self) -> str:
        return self.runtime.platform

    @property
    def half(self) -> "Half":
        return self.runtime.half

    @property
    def live_added_classes(self) -> tuple[str, ...]:
        return next((self.added_classes_of(served.expected) for served in self.served.values()), ())

    @property
    def largest_half(self) -> "Half":
        return self._runtimes[max(list(self._runtimes), key=len)].half

    def added_classes_of(self, state: State) -> tuple[str, ...]:
        return state.manifest.classes[len(self._runtimes[()].config.classes) :]

    def runtime_with(self, added_classes: Sequence[str]) -> Runtime:
        """Returns the runtime that has the classes of node.toml and then these. Each is built only once."""
        added, first = tuple(added_classes), self._runtimes[()]
        if added not in self._runtimes:
            self._runtimes[added] = first.with_classes((*first.config.classes, *added))
        return self._runtimes[added]

    def runtime_of(self, state: State) -> Runtime:
        return self.runtime_with(self.added_classes_of(state))

    def working_with(self, added_classes: Sequence[str]) -> "Node":
        """Returns this node as one job sees it, with a runtime that has the classes of that job's states."""
        view = copy.copy(self)
        view.runtime = self.runtime_with(added_classes)
        return view

    def adopt(self, tensors: Mapping[str, AnyTensor], added_classes: Sequence[str]) -> State:
        """Returns the state that holds these tensors, which have come from elsewhere."""
        runtime = self.runtime_with(added_classes)
        return runtime.sharing(adopted(runtime.layout, tensors))

    def _sample_output(self, state: State) -> tuple[float, ...]:
        """Is worked out once for a state, since the model's code cannot change while the node runs."""
        if (known := self._sample_outputs.get(state.id)) is None:
            known = self._sample_outputs[state.id] = self.runtime_of(state).sample_output(state)
        return known

    def state(self, state: str, lease: Lease | None = None, measuring: bool = False) -> State:
        """Returns a scratch state of the lease, or else a stored state, which is checked as it is read.

        A state that has relearnt erased data is given only to a caller that is `measuring`.
        """
        if lease and state in lease.states:
            if not measuring:
                lease.refuse_relearnt(state)
            return lease.states[state].state
        if lease and (known := lease.loaded.get(state)):
            return known
        if state not in self.store:
            raise NodeError(f"it does not hold state {short(state)}")
        stored, sample_output = self.store.get(state)
        runtime = self.runtime_of(stored)
        check_fits(runtime.layout, stored)
        # Tensors come back from the disk sorted by name; reports list layers in the model's order.
        order = {key: stored.manifest.tensors[key] for key in runtime.layout.tensors}
        stored = runtime.sharing(State(stored.manifest.model_copy(update={"tensors": order}), stored.tensors))
        computed = self._sample_output(stored)
        agrees = close(np.array(computed), np.array(sample_output), tolerance=1e-2)
        # In format 1, the output was computed without what a model's own `eval` makes of its weights.
        if not agrees and not (self.store.format_of(state) == 1 and runtime.half.has_own_modes):
            raise IntegrityError(
                f"state {short(state)} no longer gives the output that it gave when it was stored: "
                f"the code of {self.config.model.source} has changed"
            )
        if lease:
            lease.remember(stored)
        return stored

    def optimiser(self, state: str, lease: Lease) -> dict[str, AnyTensor]:
        if state in lease.states and (tensors := lease.states[state].optimiser) is not None:
            return tensors
        return self.store.get_optimiser(state) if state else {}

    def keep(self, state: str, lease: Lease) -> None:
        """Stores a scratch state, and logs it after any scratch states that it came from."""
        with self._changing:
            if state not in lease.states:
                for served in self.served.values():  # A damaged file is mended from what is in memory.
                    if served.expected.id == state and self.store.damage_to(state):
                        self.store.put(served.expected, self._sample_output(served.expected))
                self.state(state)
                return
            lease.refuse_relearnt(state)
            lineage = [lease.states[state]]
            while (parent := lease.states.get(lineage[0].parent)) and parent not in lineage:
                if parent.state.id in self.store and not self._is_news(parent):
                    break
                lineage.insert(0, parent)
            self._store(lineage)
            lease.remove(state)

    def _is_news(self, scratch: Scratch) -> bool:
        """Tells whether the log lacks this way of making the state.

        A second way of making a stored state is worth logging, since it may be the one that never read erased
        data.
        """
        return scratch.fact is not None and not self.log.has(scratch.state.id, scratch.fact)

    def _store(self, lineage: Sequence[Scratch]) -> None:
        last = lineage[-1]
        if last.state.id not in self.store:
            self.store.check_room(sum(tensor.nbytes for tensor in last.tensors.values()))
        # The log comes first: a crash may leave an entry without its state, never the reverse.
        if any(map(self._is_news, lineage)) or last.state.id not in self.store:
            for step in lineage:
                self.log.append(
                    step.event, state=step.state.id, parent=step.parent, fact=step.fact, note=step.note
                )
        if last.optimiser is not None:
            self.store.put_optimiser(last.state.id, last.optimiser)
        self.store.put(last.state, self._sample_output(last.state))

    def drop(self, state: str) -> None:
        with self._changing:
            if any(served.expected.id == state for served in self.served.values()):
                raise NodeError(f"state {short(state)} is being served")
            if state in self.store:
                self.log.append("drop", state=state)
                self.store.drop(state)
                self._sample_outputs.pop(state, None)

    def purge(self, erasure: str, keep: Collection[str] = ()) -> None:
        """Deletes every optimiser, and every state that is neither served nor in `keep`.

        An old state, a half-trained one and an optimiser's moments may all hold what was erased.
        """
        with self._changing:
            for state in set(self.store.ids()) - self.serving - set(keep):
                self.drop(state)
            for state in self.store.ids("optimisers"):
                self.store.drop(state, ["optimisers"])
            self.log.append("purge", note=erasure)

    @contextmanager
    def standing_still(self) -> Iterator[None]:
        """Stops any state from being stored, deleted or activated during the block."""
        with self._changing:
            yield

    def _load(self, versions: Sequence[Version]) -> dict[str, ServedModel]:
        states = [self.state(version.state_of(self._part)) for version in versions]
        return {
            version.digest(): self.runtime_of(state).serve(version, state)
            for version, state in zip(versions, states, strict=True)
        }

    def activate(
        self, versions: Sequence[Version], expected: Sequence[str], note: str = "", dry_run: bool = False
    ) -> None:
        """Serves exactly these versions. Nothing else changes what a node serves."""
        if len(versions) > (1 if self.config.role == "edge" else 8):
            raise InputError("an edge serves one version, and the server at most eight")
        with self._changing:
            if list(expected) != list(self.served):
                raise NodeError("another coordinator has changed what it serves; run the command again")
            loaded = self._load(versions)
            if dry_run:
                return
            if self.log.damage():
                self.log.mend()
            self.log.append("activate", versions=tuple(loaded), note=note)
            write_atomically(self._pointer, _Pointer(format=1, versions=tuple(versions)).to_json())
            self.served = loaded
        logger.info("activated", extra={"fields": {"versions": list(loaded)}})

    def _with_damage(self, served: Served) -> Served:
        """Adds any damage to the node's files to a measurement.

        Such a node still serves from memory, but would not start again until a rollout has mended the files.
        """
        damage = (self.store.damage_to(served.version.state_of(self._part)), self.log.damage())
        faults = [f"{fault}. Mend it before a restart, with: splitaudit rollout" for fault in damage if fault]
        return served.model_copy(update={"irregularities": (*faults, *served.irregularities)})

    def measure(self) -> Measurement:
        with self._changing:
            served = tuple(self._with_damage(module.measure()[1]) for module in self.served.values())
            length, head = self.log.position()
        return Measurement(
            served=served,
            classes=(*self.config.model.classes, *self.live_added_classes),
            statistics=self.runtime.statistics,
            notes=self.runtime.notes,
            takes_gradients=self.runtime.takes_gradients,
            log_length=length,
            log_head=head,
        )

    def snapshot(self, lease: Lease) -> str:
        live = self.live
        state, _ = live.measure()
        return lease.add(Scratch(state, "snapshot", parent=live.expected.id))
