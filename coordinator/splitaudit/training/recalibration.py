"""Takes the step of a lineage that estimates new running statistics from one edge's data."""

from splitaudit.cluster.session import Cluster
from splitaudit.training.turns import platforms_of
from splitaudit_common.documents import checked
from splitaudit_common.evidence.questions import Calibration, Recalibration
from splitaudit_common.evidence.version import Recipe, Version


def recalibrated(
    cluster: Cluster, parent: Version, edge: str, location: str, data: Calibration, fleet: tuple[str, ...]
) -> tuple[Version, Recipe | None]:
    question = checked(Recalibration, edge=edge, pair=parent.pair(edge), location=location, calibration=data)
    [pair] = cluster.evidence.recalibrate([question])
    recipe = Recipe(
        format=1,
        kind="recalibrate",
        parent=parent.digest(),
        settings=data.model_dump(mode="json", exclude={"forget", "roster"}) | {"location": location},
        rosters={edge: data.roster} if data.roster else {},
        platforms=platforms_of(cluster, [edge]),
        fleet=fleet,
    )
    return parent.changing(pair.server, {edge: pair.edge}, fleet), recipe if data.roster else None
