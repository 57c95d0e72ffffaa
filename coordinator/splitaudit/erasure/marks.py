"""Before an erasure deletes the data, the edges use it once more, to test what the servers answer with."""

from collections.abc import Sequence

from splitaudit.cluster.session import Cluster
from splitaudit.judging.results import MarkTest
from splitaudit.judging.rules.v3.marks import judge_marks
from splitaudit_common.config import SERVER
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.answers import MarkSums
from splitaudit_common.evidence.questions import ServedMarks

# The same test would fail again on every run, so a false alarm must be far rarer here than in `verify`.
ERROR_RATE = 1e-7


def require_gone(cluster: Cluster, names: Sequence[str], version: str) -> dict[str, MarkTest]:
    """Raises if some server answers with a model that has a request's marks. Returns the primary's tests."""
    registry, tests = cluster.fleet.registry(), {}
    states = registry.versions[version].version
    edges = [
        edge
        for edge, offered in cluster.capabilities().items()
        # An edge that has yet to get its new half serves nothing.
        if offered.marks and states.state_of(edge) in cluster.states.on[edge]
    ]
    for name in names if edges else ():
        for server in (*cluster.replicas, SERVER):
            question = ServedMarks(version=version, server=server, forget=registry.erasures[name].forget)
            reaching = [edge for edge in edges if server in (SERVER, *cluster.capabilities()[edge].replicas)]
            sums = cluster.evidence.ask([(edge, question) for edge in reaching], MarkSums)
            tests[name] = test = judge_marks([], [], sums, ERROR_RATE)
            if test.outcome == "remains":
                raise IntegrityError(
                    f"{server} still answers with a model that was trained on the data of {name}, whatever "
                    f"it has signed: the marks give z = {test.served:.1f}, where chance gives under "
                    f"{test.limit:.1f}. Nothing was deleted. Repair that server, and run this again."
                )
    return {name: test for name, test in tests.items() if test.samples}
