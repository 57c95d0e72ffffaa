"""A registry is restored from each moment of a history, and hears other witnesses in each order."""

from itertools import permutations, product

import pytest

from splitaudit_common.documents import digest_of
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.casework import Casework
from splitaudit_common.evidence.questions import Forget, Pair
from splitaudit_common.evidence.version import ErasureRequest, Restored, Version
from splitaudit_common.registry import transitions
from splitaudit_common.registry.merging import Knowledge, KnownRequest
from splitaudit_common.registry.tables import Registry

TIME = "2026-01-01T00:00:00+00:00"
RECEIPT = transitions.ReceiptSummary(remains=(), tested=False, records=1)
TAINTED = {"first": {"trained"}, "second": {"trained", "after first"}}


def registered(registry, label, without=()):
    version = Version.of(Pair(edge=digest_of(label), server=digest_of([label])))
    transitions.Register(version=version, origin=label, without=without).apply_to(registry)
    return version.digest()


def closing(name, version):
    return transitions.Close(
        receipts={name: RECEIPT},
        opened={name: TIME},
        casework={name: Casework()},
        version=version,
        unmark_others=False,
    )


def history():
    """Returns a snapshot and the live version after each change: two erasures, and a cancellation."""
    registry = Registry.open(None)
    base, live = registered(registry, "base"), registered(registry, "trained")
    moments, erased = [(registry.snapshot(), live)], ()

    def step(transition):
        transition.apply_to(registry)
        moments.append((registry.snapshot(), live))

    for label, name in enumerate(("first", "typo", "second")):
        request = ErasureRequest(forget=Forget(classes=(label,)), before=live, opened=TIME, edges=("gate",))
        step(transitions.Open(name=name, request=request))
        if name == "typo":
            step(transitions.Cancel(name=name))
            continue
        live = registered(registry, f"after {name}", erased)
        step(transitions.Commit(names=(name,), version=live, deleting=()))
        step(transitions.RetireAllBut(names=(name,), spared={base, live}))
        step(closing(name, live))
        erased += (name,)
    return moments


MOMENTS = history()


def registry_at(moment, from_backup=False):
    (snapshot, live), registry = MOMENTS[moment], Registry.open(None)
    registry.fill(snapshot.replacing(restored=Restored(version=live) if from_backup else None))
    return registry


def knowledge_at(moment):
    registry = registry_at(moment)
    requests = [KnownRequest.of(registry, name) for name in registry.erasures]
    return Knowledge(requests=requests, purged=registry.closed_names)


KNOWLEDGE = [knowledge_at(moment) for moment in range(len(MOMENTS))]


def assert_erased_stays_erased(registry, latest):
    merged = registry.snapshot()
    assert merged.erasures == MOMENTS[latest][0].erasures
    kept = registry.kept_versions.values()
    assert "base" in {known.origin for known in kept}, "what never read the data must not be lost"
    for name, known in product(registry.closed_names, kept):
        assert name in known.without and known.origin not in TAINTED[name]


@pytest.mark.parametrize("backup", range(len(MOMENTS)))
def test_no_order_of_hearing_the_nodes_undoes_an_erasure(backup):
    for moments in permutations(range(len(MOMENTS)), 2):
        registry = registry_at(backup, from_backup=True)
        for node, moment in zip(("gate", "yard"), moments, strict=True):
            transitions.Merge(knowledge=KNOWLEDGE[moment].replacing(heard=(node,))).apply_to(registry)
        assert_erased_stays_erased(registry, max(backup, *moments))
        assert registry.site.restored.heard == ("gate", "yard")


def test_a_coordinators_copy_of_any_age_never_undoes_an_erasure():
    for server, coordinator in product(range(len(MOMENTS)), repeat=2):
        transitions.Merge(knowledge=KNOWLEDGE[coordinator]).apply_to(registry := registry_at(server))
        assert_erased_stays_erased(registry, max(server, coordinator))
        assert registry.site.restored is None


@pytest.mark.parametrize("witness", [{"purged": ["first"]}, {"receipted": {"first": Forget(classes=(0,))}}])
def test_a_purge_or_a_receipt_with_no_note_bars_serving_until_a_note_comes(witness):
    transitions.Merge(knowledge=Knowledge(**witness)).apply_to(registry := registry_at(0, from_backup=True))
    assert registry.barred == ["first"]
    transitions.Merge(knowledge=KNOWLEDGE[-1]).apply_to(registry)
    assert registry.barred == []


@pytest.mark.parametrize("name", ["first", "typo"])
def test_a_request_that_has_ended_cannot_be_committed_closed_or_opened_again(name):
    registry, live = registry_at(-1), MOMENTS[-1][1]
    for transition in (transitions.Commit(names=(name,), version=live, deleting=()), closing(name, live)):
        with pytest.raises(InputError, match=f"{name} is {registry.erasures[name].state}"):
            transition.apply_to(registry)
    with pytest.raises(InputError, match=f"already an erasure request called {name}"):
        transitions.Open(name=name.upper(), request=registry.erasures[name]).apply_to(registry)


def test_a_request_cannot_close_on_a_version_that_may_know_its_data():
    registry, live = registry_at(1), MOMENTS[1][1]
    with pytest.raises(NodeError, match="no longer answers first"):
        closing("first", live).apply_to(registry)
    assert registry.erasures["first"].state == "open"
