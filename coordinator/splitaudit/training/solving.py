"""Solves a version's head from the sums of every edge's features. All the rest of the model stays frozen."""

from collections.abc import Mapping
from typing import NamedTuple

from splitaudit.cluster.session import Cluster
from splitaudit.training.turns import NoDataError, Rosters
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Derived
from splitaudit_common.evidence.questions import Pair, Solve, Source, Sum
from splitaudit_common.evidence.version import Recipe, Version


class Solved(NamedTuple):
    version: Version
    recipe: Recipe
    embedded: int  # So many samples had no stored features, and were run through the frozen part.


def solve_head(
    cluster: Cluster,
    base: Version,
    rosters: Rosters,
    added_classes: tuple[str, ...],
    away: Mapping[str, str] | None = None,
    afresh: bool = False,
) -> Solved:
    """`away` has the rosters of edges that are away, whose sums are used as the server holds them."""
    if len(base.edges) > 1:
        raise InputError("the edges have different halves in that version, so no one head can be solved")
    pair = base.pair(cluster.edges[0])
    present = {edge: taken.roster for edge, taken in rosters.items() if taken.roster and taken.samples}
    if not present:
        raise NoDataError("no edge at hand has data to solve a head from")
    read = dict(sorted((present | dict(away or {})).items()))
    asked = [
        (edge, Sum(edge=edge, pair=pair, roster=roster, added_classes=added_classes, afresh=afresh))
        for edge, roster in present.items()
    ]
    summed = cluster.evidence.ask(asked, Derived)
    sources = tuple(Source(edge=edge, roster=roster) for edge, roster in read.items())
    [head] = cluster.evidence.ask(
        [(SERVER, Solve(pair=pair, sources=sources, added_classes=added_classes))], Derived
    )
    recipe = Recipe(
        format=1,
        kind="solve",
        parent=base.digest(),
        settings={"added_classes": [*added_classes]},
        rosters=read,
    )
    version = Version.of(Pair(edge=summed[0].state, server=head.state))
    return Solved(version, recipe, sum(answer.batches for answer in summed))
