"""`rollout` and `rollback` move a site to another version, so that no request meets halves of two."""

from collections.abc import Sequence

from splitaudit.cluster.attesting import attested_log, require_present
from splitaudit.cluster.session import Cluster
from splitaudit.judging.attestation import Attestation
from splitaudit.judging.measures import overall
from splitaudit.judging.verdicts import PASS, rejects
from splitaudit.reports.outcomes import Canary, RolledOut
from splitaudit.requests.restore_sync import require_no_hold
from splitaudit.versions.activation import Serving, changing_alone
from splitaudit.versions.finder import Finder
from splitaudit.versions.registration import LIVE, stage
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, IntegrityError, NodeError, listing, short
from splitaudit_common.evidence.answers import Tally
from splitaudit_common.evidence.questions import Count, Forget
from splitaudit_common.evidence.version import Version
from splitaudit_common.registry import transitions
from splitaudit_common.registry.tables import Registry


def rollout(
    site: Coordinator,
    model: str = LIVE,
    *,
    canaries: Sequence[str] = (),
    unverified: bool = False,
    past_erasure: bool = False,
) -> RolledOut:
    """Makes every node at hand, or only the canaries, serve a version. "live" repairs drift."""
    first = site.fleet.edges(canaries) if canaries else ()
    return work_on(
        site, lambda cluster, find: roll_out(cluster, find.registered(model), unverified, past_erasure, first)
    )


def rollback(site: Coordinator, *, unverified: bool = False, past_erasure: bool = False) -> RolledOut:
    """Undoes a rollout that is under way, or else the last one."""
    # The target is chosen once, so that carrying on after an outage cannot turn round.
    target: list[Version] = []

    def work(cluster: Cluster, _: Finder) -> RolledOut:
        with cluster.leases.alone():
            target[:] = target or [_version_before(cluster)]
            return roll_out(cluster, target[0], unverified, past_erasure, back=True)

    return work_on(site, work)


def catch_up(site: Coordinator) -> Attestation:
    """Moves edges that the server refuses to the live version. Canaries and drift are left as they are."""

    def work(cluster: Cluster, _: Finder) -> Attestation:
        with changing_alone(cluster) as serving:
            for live in serving.on[SERVER][:1]:
                # The others must wait for an edge that has their half.
                able = [
                    edge for edge in serving.found.behind() if cluster.states.holder_of(live.state_of(edge))
                ]
                serving.move(able, live, "catching up")
            serving.delete_retired()
            return serving.attest()

    return work_on(site, work)


def roll_out(
    cluster: Cluster,
    version: Version,
    unverified: bool = False,
    past_erasure: bool = False,
    canaries: Sequence[str] = (),
    back: bool = False,
) -> RolledOut:
    """Moves the nodes to `version`, and attests them afterwards."""
    if absent := [cluster.away[edge] for edge in canaries if edge in cluster.away]:
        raise NodeError("; ".join(absent))
    with changing_alone(cluster) as serving:
        tried = move_nodes(cluster, serving, version, unverified, past_erasure, canaries, back)
        return RolledOut(**dict(serving.attest()), target=version.digest(), canaries=tried)


def move_nodes(
    cluster: Cluster,
    serving: Serving,
    version: Version,
    unverified: bool,
    past_erasure: bool,
    canaries: Sequence[str] = (),
    back: bool = False,
) -> dict[str, Canary]:
    """Takes the steps of a rollout, and returns how the canaries did.

    Each step leaves a site that serves, and running it again carries on from any of them.
    """
    fleet, name = cluster.fleet, version.digest()
    registry = fleet.registry()
    if registry.versions[name].retired:
        raise InputError(f"version {short(name)} was retired, and its states were deleted")
    require_no_hold(fleet, registry, registry.versions[name].without)
    live, moving = serving.on[SERVER][:1], canaries or cluster.edges
    note = _pass_gates(registry, name, serving.found.version, moving, unverified, past_erasure)
    stage(cluster, version)
    # Each node reads its state back from its disk, hashes it and runs it, before any of them switches.
    cluster.tasks.each(
        lambda node: fleet.nodes[node].activate([version], serving.on[node], dry_run=True), cluster.nodes
    )
    tried = _try_out(cluster, canaries, (live or [version])[0], version)
    fleet.change_if_news(transitions.NoteRollback(target=name if back else ""))
    # The server answers the old and the new version for as long as any edge may ask for either.
    if version not in serving.on[SERVER]:
        used = [
            served
            for served in serving.on[SERVER][1:]
            if any(served in serving.on[edge] for edge in cluster.edges)
        ]
        serving.switch(SERVER, [*live, *used, version], note)
    serving.move(moving, version, note)
    if not canaries:
        serving.switch(SERVER, [version], note)
        serving.delete_retired()
    fleet.change_if_news(transitions.NoteRollback(target=""))
    return tried


def _try_out(cluster: Cluster, edges: Sequence[str], live: Version, new: Version) -> dict[str, Canary]:
    pairs = [(edge, new.pair(edge), live.pair(edge)) for edge in edges]
    asked = [(edge, Count(measure="accuracy", pair=pair, before=old, after=old)) for edge, pair, old in pairs]
    counts = [overall(tally) for tally in cluster.evidence.ask(asked, Tally)]
    return {
        edge: Canary(live=paired.first.value, new=paired.second.value)
        for edge, paired in zip(edges, counts, strict=True)
    }


def _version_before(cluster: Cluster) -> Version:
    """Returns where a rollback goes. It undoes a rollout that is under way, or else the last one."""
    attestation, registry = require_present(cluster.fleet, [SERVER]), cluster.fleet.registry()
    under_way = len(attestation.serving(SERVER)) > 1
    target = registry.site.rolling_back_to or (attestation.version if under_way else None)
    if not target:
        log = attested_log(cluster.fleet.server, attestation.nodes[SERVER].measurement)
        earlier = (entry.versions[0] for entry in reversed(log) if entry.versions)
        target = next((name for name in earlier if name != attestation.version), None)
    if not target:
        raise InputError("no other version has been live, so there is nothing to roll back to")
    return registry.versions[target].version


def _doubt(registry: Registry, name: str, live: str | None, edges: Sequence[str]) -> str:
    claim = registry.versions[name].claim
    if not claim or claim.verdict == PASS or registry.is_settled(name):
        return ""
    if claim.verdict == "inconclusive" and any(
        filed.accepted == name for filed in registry.erasures.values()
    ):
        return ""
    if claim.verdict or not claim.edges:
        return f"its claim of a deletion is {claim.verdict or 'not verified'}"
    # An edge that comes back can verify only once it runs the live version.
    lacking = [edge for edge in edges if edge not in claim.edges and name != live]
    return f"its claim of a deletion is not verified on {listing(lacking)}" if lacking else ""


def _undone(registry: Registry, name: str, live: str | None) -> list[str]:
    """Returns the erasures that hold now, and that this version is not known to honour."""
    if live == name:
        return []
    now, target = registry.versions[live or name], registry.versions[name]
    requests = {key: request for key, request in registry.summaries.items() if request.state != "cancelled"}
    honoured, honoured_now = set(target.without), set(now.without)
    undone = [
        f"erasure request {key}"
        for key, request in requests.items()
        if (request.state == "closed" or key in honoured_now) and key not in honoured
    ]
    kept = [claim.forget for claim in registry.claims_of(target.claim)]

    def is_kept(forget: Forget) -> bool:
        classes = {number for deletion in kept for number in deletion.classes}
        return set(forget.classes) <= classes if forget.classes else forget in kept

    for claim in registry.claims_of(now.claim):
        requested = any(request.forget == claim.forget for request in requests.values())
        if not (rejects(claim.verdict) or is_kept(claim.forget) or requested):
            undone.append(f"the deletion that followed version {short(claim.before)}")
    return undone


def _pass_gates(
    registry: Registry,
    name: str,
    live: str | None,
    edges: Sequence[str],
    unverified: bool,
    past_erasure: bool,
) -> str:
    """Refuses a rollout that needs a flag which was not given.

    Returns a note for the nodes' logs of what the flags overrode.
    """
    for key, request in registry.open_erasures.items():
        if request.version not in ("", name):
            raise InputError(
                f"erasure request {key} now rests on version {short(request.version)}. Close it first."
            )
    doubt, undone = _doubt(registry, name, live, edges), _undone(registry, name, live)
    back = f"it goes back past {listing(undone)}" if undone else ""
    flags = (" --unverified" if doubt else "") + (" --past-erasure" if back else "")
    note = ", and ".join(filter(None, (doubt, back)))
    if (doubt and not unverified) or (back and not past_erasure):
        advice = "Verify it, or override" if doubt else "It may know what was erased. Override"
        raise IntegrityError(
            f"version {short(name)} was not activated: {note}. "
            f"{advice} with: splitaudit rollout {short(name)}{flags}"
        )
    return note
