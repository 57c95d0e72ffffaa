"""Compares a new version's accuracy with the live one's, before it takes that one's place."""

from dataclasses import astuple

from splitaudit.cluster.session import Cluster
from splitaudit.judging.intervals import BEFORE, THIS, Paired
from splitaudit.judging.measures import others
from splitaudit.judging.site_summary import survey
from splitaudit.reports.outcomes import Accuracy
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Tally
from splitaudit_common.evidence.questions import Count, Forget
from splitaudit_common.evidence.version import Version


def check_limit(most_drop: float | None) -> None:
    if most_drop is not None and not -1 <= most_drop <= 1:
        raise InputError(f"--max-accuracy-drop takes a share, such as 0.02 or 2%; got {most_drop:g}")


def count_of(edge: str, new: Version, old: Version) -> Count:
    return Count(measure="accuracy", pair=new.pair(edge), before=old.pair(edge), after=old.pair(edge))


def live_version(cluster: Cluster) -> Version | None:
    """Returns the live version, or None if the nodes at hand cannot run it."""
    for live in cluster.attestation.serving(SERVER)[:1]:
        if all(cluster.states.holder_of(live.state_of(edge)) for edge in cluster.edges):
            return live
    return None


def _classes_left_out(cluster: Cluster) -> list[int]:
    """Returns the erased and the new classes, which the comparison leaves out.

    Erased classes are meant to be lost, and a gain on a new class must not hide a fall on the others.
    """
    registry = cluster.fleet.registry()
    new = range(len(cluster.classes), len(cluster.classes) + len(registry.site.added_classes))
    return [*(label for forget in registry.erased_data for label in forget.classes), *new]


def compared(cluster: Cluster, new: Version, most_drop: float | None) -> Accuracy | None:
    """Returns the accuracy of the live version and of `new`, or None if they cannot be compared.

    Edges that have the same test data and the same states count once.
    """
    old, data = live_version(cluster), survey(cluster.evidence, cluster.edges, Forget())
    distinct: dict[object, tuple[str, Count]] = {}
    for edge in cluster.edges:
        if old and sum(data[edge].test):
            count = count_of(edge, new, old)
            distinct.setdefault((data[edge].test_digest, count), (edge, count))
    tallies, left_out = cluster.evidence.ask(list(distinct.values()), Tally), _classes_left_out(cluster)
    counts = [Paired.of(tally, others(tally, left_out), BEFORE, THIS) for tally in tallies]
    if not sum(paired.total for paired in counts):
        if most_drop is not None and most_drop < 1 and cluster.attestation.version:
            raise InputError(
                "--max-accuracy-drop needs test data, and an edge at hand that has the live version"
            )
        return None
    pooled = Paired(*map(sum, zip(*map(astuple, counts), strict=True)))
    return Accuracy(
        before=pooled.first.value, after=pooled.second.value, samples=pooled.total, least_fall=pooled.drop.low
    )
