"""A registry is restored from each moment of a history, and hears other copies in each order."""

from itertools import permutations, product

import pytest

from splitaudit.requests import transitions
from splitaudit.requests.merging import NodeKnowledge, merge_ledger, merge_notes
from splitaudit.requests.notes import Note
from splitaudit_common.documents import digest_of
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Forget, Pair
from splitaudit_common.evidence.version import ErasureRequest, Registered, Registry, Restored, Version

TIME = "2026-01-01T00:00:00+00:00"


def changed(registry, changes):
    return registry.replacing(**changes, generation=registry.generation + 1)


def with_version(registry, label, without=()):
    version = Version.of(Pair(edge=digest_of(label), server=digest_of([label])))
    known = Registered(version=version, created=TIME, origin=label, without=without)
    return changed(registry, {"versions": registry.versions | {version.digest(): known}}), version.digest()


def history():
    """Returns the registry and the live version after each change: two erasures, and a cancellation."""
    registry, base = with_version(Registry(format=1, generation=0, versions={}, tags={}), "base")
    registry, live = with_version(registry, "trained")
    moments, erased = [(registry, live)], ()

    def step(changes):
        nonlocal registry
        registry = changed(registry, changes)
        moments.append((registry, live))

    for label, name in enumerate(("first", "typo", "second")):
        request = ErasureRequest(forget=Forget(classes=(label,)), before=live, opened=TIME, edges=("gate",))
        step(transitions.file(registry, name, request))
        if name == "typo":
            step(transitions.amend(registry, {name: {"state": "cancelled"}}))
            continue
        registry, live = with_version(registry, f"after {name}", erased)
        step(transitions.commit(registry, [name], live, deleting=()))
        step(transitions.retire(registry, [name], spared={base, live}))
        step(transitions.close(registry, {name: TIME}, live))
        erased += (name,)
    return moments


MOMENTS = history()
TAINTED = {"first": {"trained"}, "second": {"trained", "after first"}}


def kept_by(registry, name):
    return tuple(
        key for key, known in registry.versions.items() if name in known.without and not known.retired
    )


def knowledge_at(moment):
    registry = MOMENTS[moment][0]
    notes = [
        Note(format=1, generation=registry.generation, name=name, filed=filed, kept=kept_by(registry, name))
        for name, filed in registry.erasures.items()
    ]
    return NodeKnowledge(notes, purged=[*registry.closed_erasures], excluded=[*registry.erasures])


def assert_erased_stays_erased(merged, latest):
    states = {name: filed.state for name, filed in merged.erasures.items()}
    assert {name: states.get(name) for name in latest.closed_erasures} == dict.fromkeys(
        latest.closed_erasures, "closed"
    )
    assert states.keys() == latest.erasures.keys()
    kept = [known for known in merged.versions.values() if not known.retired]
    assert "base" in {known.origin for known in kept}, "what never read the data must not be lost"
    for name, known in product(merged.closed_erasures, kept):
        assert name in known.without and known.origin not in TAINTED[name]


@pytest.mark.parametrize("backup", range(len(MOMENTS)))
def test_no_order_of_hearing_the_nodes_undoes_an_erasure(backup):
    old, live = MOMENTS[backup]
    for moments in permutations(range(len(MOMENTS)), 2):
        registry = old.replacing(restored=Restored(version=live))
        for node, moment in zip(("gate", "yard"), moments, strict=True):
            registry = changed(registry, merge_notes(registry, {node: knowledge_at(moment)}))
        latest = MOMENTS[max(backup, *moments)][0]
        assert_erased_stays_erased(registry, latest)
        assert (registry.erasures, registry.restored.heard) == (latest.erasures, ("gate", "yard"))


def test_a_ledger_of_any_age_never_undoes_an_erasure():
    for server, coordinator in product(range(len(MOMENTS)), repeat=2):
        registry, ledger = MOMENTS[server][0], MOMENTS[coordinator][0]
        kept = kept_by(ledger, [*ledger.closed_erasures][-1]) if ledger.closed_erasures else ()
        merged = changed(registry, merge_ledger(registry, ledger.erasures, kept))
        assert_erased_stays_erased(merged, MOMENTS[max(server, coordinator)][0])


def test_a_node_that_has_purged_with_no_note_bars_serving():
    old, live = MOMENTS[0]
    registry = old.replacing(restored=Restored(version=live))
    heard = {"gate": NodeKnowledge([], purged=["first"], excluded=["first"])}
    assert changed(registry, merge_notes(registry, heard)).barred == ["first"]


@pytest.mark.parametrize("name", ["first", "typo"])
def test_a_request_that_has_ended_cannot_be_committed_or_closed_again(name):
    registry, live = MOMENTS[-1]
    with pytest.raises(InputError, match=f"{name} is {registry.erasures[name].state}"):
        transitions.commit(registry, [name], live, deleting=())
    with pytest.raises(InputError, match=f"{name} is {registry.erasures[name].state}"):
        transitions.close(registry, {name: TIME}, live)
