"""`recalibrate` makes a version with new running statistics and the same weights."""

from typing import Any

from splitaudit.cluster.classes import added_classes_of
from splitaudit.reports.outcomes import NewVersion
from splitaudit.requests.forget_sets import Erasure, resolve
from splitaudit.training.recalibration import recalibrated
from splitaudit.training.turns import todays_rosters
from splitaudit.versions.finder import Finder, Model
from splitaudit.versions.publishing import identity_of, publish
from splitaudit.versions.registration import LIVE
from splitaudit.workflows.coordinator import Coordinator
from splitaudit.workflows.deriving import derive
from splitaudit_common.documents import checked
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Calibration, Forget


def recalibrate(
    site: Coordinator,
    model: Model = LIVE,
    *,
    location: str = "joint",
    calibration: str = "all",
    forget: Erasure | None = None,
    edge: str | None = None,
    tag: str | None = None,
    activate: bool = False,
    **settings: Any,
) -> NewVersion:
    """Re-estimates running statistics on one edge's data.

    `settings` may give the estimator, batch_size and seed.
    """
    if (calibration == "all") != (forget is None):
        raise InputError("--calibration forget or retain and a forget set go together")
    if edge is None and len(site.fleet.edges()) > 1:
        raise InputError("say with --edge whose data calibrates")
    [source] = site.fleet.edges([edge] if edge else ())
    settings = site.fleet.config.audit.model_dump(include={"estimator", "batch_size", "seed"}) | settings

    def make(find: Finder) -> NewVersion:
        erased = Forget() if forget is None else resolve(find.cluster, forget)
        data = checked(Calibration, forget=erased, part=calibration, **settings)
        parent, where = find(model), "joint" if location == "all" else location
        added = added_classes_of(find.cluster, parent)
        roster = todays_rosters(find.cluster, (source,), erased, data.part, added)[source].roster
        data = data.model_copy(update={"roster": roster or ""})
        version, made = recalibrated(find.cluster, parent, source, where, data, site.fleet.edges())
        origin = f"recalibrate {where} on {data.part} data"
        return publish(find.cluster, version, origin, tag, find.heritage(model), made)

    recipe = ("recalibrate", identity_of(model), location, calibration, forget, source, settings)
    return derive(site, recipe, make, tag, activate, needed=[source])
