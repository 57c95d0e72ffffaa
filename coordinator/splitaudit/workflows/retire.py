"""Retires versions for good, since an old state still holds what a later one has erased."""

from collections.abc import Sequence

from splitaudit.cluster.session import Cluster
from splitaudit.reports.outcomes import Retired
from splitaudit.requests.pending_steps import is_verified
from splitaudit.versions.activation import changing_alone
from splitaudit.versions.finder import Finder
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, short
from splitaudit_common.evidence.version import Version
from splitaudit_common.registry import transitions
from splitaudit_common.registry.tables import Registry


def retire(site: Coordinator, models: Sequence[str] = (), *, others: bool = False) -> Retired:
    """Stops serving these versions, or with `others` all but the live one, and deletes their states."""
    if bool(models) == others or isinstance(models, str):
        raise InputError("give a list of the versions to retire, or --others for all but the live one")

    def work(cluster: Cluster, find: Finder) -> Retired:
        return _retire(cluster, [find.registered(model, retired=True) for model in models] or None)

    return work_on(site, work)


def _retire(cluster: Cluster, chosen: Sequence[Version] | None) -> Retired:
    """Retires the chosen versions, or all but the live one if `chosen` is None.

    The registry is changed first, so that the rest can be redone after an interruption.
    """
    with changing_alone(cluster) as serving:
        registry = cluster.fleet.registry()
        live = serving.found.version
        others = [name for name in registry.kept_versions if name != live]
        names = others if chosen is None else list(dict.fromkeys(version.digest() for version in chosen))
        if live is None or live in names:
            raise InputError("the live version cannot be retired. Roll another one out first.")
        answered = _requests_to_fix(cluster, registry, live, names)
        cluster.fleet.change(transitions.Retire(versions=tuple(names), answered=answered, live=live))
        running = [edge for edge in cluster.edges if any(map(registry.is_retired, serving.on[edge]))]
        serving.move(running, serving.on[SERVER][0], "its version was retired")
        remaining = [version for version in serving.on[SERVER] if not registry.is_retired(version)]
        if remaining != serving.on[SERVER]:
            serving.switch(SERVER, remaining, "a version was retired")
        serving.delete_retired(strays=chosen is None)
        serving.attest()
        states = {state for name in names for state in registry.versions[name].version.states}
        shared = tuple(sorted(states & registry.states))
        return Retired(versions=tuple(names), shared=shared, away=tuple(cluster.away))


def _requests_to_fix(
    cluster: Cluster, registry: Registry, live: str, names: Sequence[str]
) -> tuple[str, ...]:
    """Returns the open requests whose before-version is being retired, which `live` must answer.

    Without its before-version a request can verify nothing more, so its answer must be final.
    """
    fixed = []
    for name, request in registry.open_erasures.items():
        if request.version or request.before not in names or registry.versions[request.before].retired:
            continue
        if not is_verified(cluster.fleet, registry, name, registry.versions[live].version):
            raise InputError(
                f"version {short(request.before)} cannot be retired yet: erasure request {name} needs it. "
                f"See: splitaudit erasure status {name}"
            )
        fixed.append(name)
    return tuple(fixed)
