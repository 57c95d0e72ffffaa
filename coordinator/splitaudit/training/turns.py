"""Decides which edge makes which pass, and when."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from splitaudit.cluster.session import Cluster
from splitaudit.judging.site_summary import survey
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Roster
from splitaudit_common.evidence.description import Plan
from splitaudit_common.evidence.questions import FEWEST_IN_A_STEP, SCALE, Forget, Part, TakeRoster

Rosters = Mapping[str, Roster]  # The keys are the edges, in the order in which they take turns.


class NoDataError(InputError):
    """A pass has nothing to read."""


@dataclass(frozen=True)
class Turn:
    """A turn is one edge's pass, or that of several edges together."""

    edges: tuple[str, ...]
    phase: str
    data: str
    share: float  # The turn uses this share of the first learning rate.


def samples_in(roster: Roster, part: str) -> int:
    return {"forget": roster.forget, "retain": roster.samples - roster.forget}.get(part, roster.samples)


def holders(rosters: Rosters, part: str) -> list[str]:
    edges = [edge for edge, roster in rosters.items() if samples_in(roster, part) > 1]
    if not edges:
        raise NoDataError(f"no edge has {part} data to train on")
    return edges


def turns_of(plan: Plan, epochs: int, rosters: Rosters, parallel: bool = False) -> list[Turn]:
    """Lists a run's turns.

    Each epoch has the method's phases and then its main pass, and each of those has the edges in turn, or
    together if `parallel` is set.
    """
    for gradient in plan.gradients.values():
        holders(rosters, gradient.data)
    turns = [Turn((next(iter(rosters)),), SCALE, "", 1)] if plan.scales else []
    for epoch in range(epochs):
        passes = {name: extra.data for name, extra in plan.phases.items() if epoch < (extra.epochs or epochs)}
        for phase, part in (passes | {"": plan.schedule.data}).items():
            share = (1 + math.cos(math.pi * epoch / epochs)) / 2
            edges = holders(rosters, part)
            groups = [tuple(edges)] if parallel else [(edge,) for edge in edges]
            turns += [Turn(group, phase, part, share) for group in groups]
    return turns


def steps_of(turn: Turn, rosters: Rosters, batch_size: int) -> int:
    """Returns the number of steps for edges that train together, whose batches add up to `batch_size`.

    The edge with the most samples takes part in every step.
    """
    sizes = [samples_in(rosters[edge], turn.data) for edge in turn.edges]
    return min(math.ceil(sum(sizes) / batch_size), max(1, max(sizes) // FEWEST_IN_A_STEP))


def todays_rosters(
    cluster: Cluster,
    edges: tuple[str, ...],
    forget: Forget,
    part: Part,
    added_classes: tuple[str, ...],
    by_class: bool = False,
) -> Rosters:
    """Has each edge list and keep the samples that a step may read today."""
    survey(cluster.evidence, edges, forget)  # This sends the list of records that `forget` stands for.
    question = TakeRoster(forget=forget, part=part, added_classes=added_classes, by_class=by_class)
    asked = [(edge, question) for edge in edges]
    return dict(zip(edges, cluster.evidence.ask(asked, Roster), strict=True))


def rosters_within(cluster: Cluster, earlier: Mapping[str, str], keep: bool, take_altered: bool) -> Rosters:
    """Returns what is left of an earlier step's rosters, on the edges at hand."""
    edges = [edge for edge in earlier if edge in cluster.edges]
    asked = [
        (edge, TakeRoster(part="all", within=earlier[edge], keep=keep, take_altered=take_altered))
        for edge in edges
    ]
    return dict(zip(edges, cluster.evidence.ask(asked, Roster), strict=True))


def platforms_of(cluster: Cluster, edges: list[str]) -> dict[str, str]:
    """Names, for each node, what must be the same for a step to give the same bits again."""
    return {
        node: f"{offered.platform}, marks: {offered.marks}" if offered.marks else offered.platform
        for node, offered in cluster.capabilities().items()
        if node in edges or node == SERVER
    }
