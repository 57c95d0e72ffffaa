"""`rollout` and `rollback`: moving a site to another version so that no request meets halves of two."""

from collections.abc import Sequence

from splitaudit.cluster.attesting import attested_log, require_present
from splitaudit.cluster.present import Cluster
from splitaudit.cluster.registry import change_registry
from splitaudit.judging.attestation import Attestation
from splitaudit.judging.measures import overall
from splitaudit.reports.outcomes import Canary, RolledOut
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit.workflows.steps.gates import pass_gates
from splitaudit.workflows.steps.models import Finder
from splitaudit.workflows.steps.registering import LIVE, stage
from splitaudit.workflows.steps.serving import changing_alone
from splitaudit_common.config import SERVER
from splitaudit_common.documents import short
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.answers import Tally
from splitaudit_common.evidence.questions import Count
from splitaudit_common.evidence.version import Version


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
    target: list[Version] = []  # chosen once, so that carrying on after an outage cannot turn round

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
                serving.move(serving.found.behind(), live, "catching up")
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
    """Each step leaves a site that serves, and running it again carries on from any of them."""
    fleet, name = cluster.fleet, version.digest()
    if absent := [cluster.away[edge] for edge in canaries if edge in cluster.away]:
        raise NodeError("; ".join(absent))
    with changing_alone(cluster) as serving:
        registry = fleet.server.read_registry()
        if registry.versions[name].retired:
            raise InputError(f"version {short(name)} was retired, and its states were deleted")
        live, moving = serving.on[SERVER][:1], canaries or cluster.edges
        note = pass_gates(registry, name, serving.found.version, moving, unverified, past_erasure)
        stage(cluster, version)
        # Each node reads its state back from its disk, hashes it and runs it, before any of them switches.
        cluster.tasks.each(
            lambda n: cluster.fleet.nodes[n].activate([version], serving.on[n], dry_run=True), cluster.nodes
        )
        tried = _try_out(cluster, canaries, (live or [version])[0], version)
        change_registry(fleet, lambda _: {"rolling_back_to": name if back else ""})
        # The server answers the old and the new version for as long as any edge may ask for either.
        if version not in serving.on[SERVER]:
            used = [v for v in serving.on[SERVER][1:] if any(v in serving.on[e] for e in cluster.edges)]
            serving.switch(SERVER, [*live, *used, version], note)
        serving.move(moving, version, note)
        if not canaries:
            serving.switch(SERVER, [version], note)
            serving.delete_retired()
        result = RolledOut(**dict(serving.attest()), target=name, canaries=tried)
        change_registry(fleet, lambda _: {"rolling_back_to": ""})
        return result


def _try_out(cluster: Cluster, edges: Sequence[str], live: Version, new: Version) -> dict[str, Canary]:
    asked = [
        (e, Count(measure="accuracy", pair=new.pair(e), before=live.pair(e), after=live.pair(e)))
        for e in edges
    ]
    found = [overall(each) for each in cluster.evidence.ask(asked, Tally)]
    return {e: Canary(live=p.first.value, new=p.second.value) for e, p in zip(edges, found, strict=True)}


def _version_before(cluster: Cluster) -> Version:
    """Where a rollback goes: it undoes a rollout that is under way, or else the last one."""
    found, registry = require_present(cluster.fleet, [SERVER]), cluster.fleet.server.read_registry()
    target = registry.rolling_back_to or (found.version if len(found.serving(SERVER)) > 1 else None)
    if not target:
        log = attested_log(cluster.fleet.server, found.nodes[SERVER].measurement)
        earlier = (entry.versions[0] for entry in reversed(log) if entry.versions)
        target = next((name for name in earlier if name != found.version), None)
    if not target:
        raise InputError("no other version has been live, so there is nothing to roll back to")
    return registry.versions[target].version
