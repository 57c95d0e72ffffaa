"""The commands that make a version share these steps."""

from collections.abc import Callable
from typing import Any

from splitaudit.cluster.session import Cluster
from splitaudit.reports.outcomes import NewVersion
from splitaudit.versions.finder import Finder
from splitaudit.versions.publishing import made_once
from splitaudit.versions.registration import check_tag
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit.workflows.rollout import roll_out


def derive(
    site: Coordinator,
    recipe: object,
    make: Callable[[Finder], NewVersion],
    tag: str | None,
    activate: bool,
    **options: Any,
) -> NewVersion:
    """Makes the version, unless `recipe` has just made it, and may then roll it out."""
    check_tag(tag)

    def work(cluster: Cluster, find: Finder) -> NewVersion:
        with made_once(find, (recipe, tag), lambda: make(find)) as made:
            active = activate and not made.held_back
            if active:
                roll_out(cluster, find.registered(made.version))
            return made.model_copy(update={"active": active})

    return work_on(site, work, **options)
