"""`replay` runs a version's lineage again, and compares the ids."""

from functools import partial

from splitaudit.cluster.session import Cluster
from splitaudit.reports.outcomes import Replayed
from splitaudit.reports.remains import counted
from splitaudit.training.lineage import Repeat, UnrepeatableError, plan_repeat, take_again
from splitaudit.training.run import discard
from splitaudit.versions.finder import Finder
from splitaudit.versions.registration import LIVE
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit_common.errors import NodeError, listing, short
from splitaudit_common.evidence.version import Registered, Version


def replay(site: Coordinator, model: str = LIVE) -> Replayed:
    """Repeats a version's steps bit for bit, on the platform that they had. A solved head needs none."""

    def work(cluster: Cluster, find: Finder) -> Replayed:
        name = find.registered(model, retired=True).digest()
        result = partial(Replayed, version=name)
        try:
            plan = _plan(cluster, name)
        except UnrepeatableError as error:
            return result(outcome="inconclusive", reason=f"It cannot be told here: {error}.")
        replayed, embedded = _run(cluster, plan)
        start = f"version {short(plan.start.digest())}" if plan.start else "its seed"
        steps_taken = f"{counted(len(plan.steps), 'step')} from {start}"
        if replayed == name:
            return result(
                outcome="same", reason=f"{steps_taken} gave the same id.", replayed=name, passes=plan.passes
            )
        if embedded or not plan.names_its_processors:
            reason = (
                f"{steps_taken} gave {short(replayed)}, but it may have been trained on another processor."
            )
            return result(outcome="inconclusive", reason=reason, replayed=replayed, passes=plan.passes)
        reason = (
            f"{steps_taken} gave {short(replayed)}. "
            "Its recipe is not all that made it, or some code has changed."
        )
        return result(outcome="different", reason=reason, replayed=replayed, passes=plan.passes)

    return work_on(site, work)


def _plan(cluster: Cluster, name: str) -> Repeat:
    registry = cluster.fleet.registry()

    def is_root(known: Registered) -> bool:
        return known.version.digest() != name and not (known.recipe and known.recipe.kind != "base")

    if (own := registry.versions[name].recipe) and own.kind == "base":
        raise UnrepeatableError("a base was trained elsewhere")
    plan = plan_repeat(registry, name, is_root)
    if away := [cluster.away[edge] for edge in plan.edges if edge in cluster.away]:
        raise NodeError("; ".join(away))
    if gone := [edge for edge in plan.edges if edge not in cluster.edges]:
        raise UnrepeatableError(f"{listing(gone)} took part, and has left the site")
    if moved := plan.moved(cluster):
        raise UnrepeatableError(f"the result depends on the platform, and {moved[0]}")
    rosters = [roster for step in plan.rosters(cluster) for roster in step.values()]
    if any(roster.excluded or roster.deleted for roster in rosters):
        raise UnrepeatableError("some of the data that it read has been erased or deleted since")
    return plan


def _run(cluster: Cluster, plan: Repeat) -> tuple[str, int]:
    """Returns the id that the steps give, and how many stored features were missing."""
    version, made, embedded = plan.start, list[Version](), 0
    for number, (step, rosters) in enumerate(zip(plan.steps, plan.rosters(cluster), strict=True)):
        with cluster.tasks.part_of("Replaying", number, len(plan.steps)):
            taken = take_again(cluster, step, version, rosters, None)
        assert taken is not None  # All of the step's data is there, as `_plan` has checked.
        version, embedded = taken.version, embedded + taken.embedded
        made.append(version)
        if taken.run:
            taken.run.finish(spare=version.states)
    for node in cluster.nodes:
        for state in {state for replayed in made for state in replayed.states} & cluster.states.on[node]:
            discard(cluster, node, state)
    assert version is not None
    return version.digest(), embedded
