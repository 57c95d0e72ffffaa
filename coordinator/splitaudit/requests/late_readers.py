"""A record may turn out to be a request's only after a model has read it. That model is not free of it."""

import logging
from collections.abc import Collection

from splitaudit.cluster.session import Cluster
from splitaudit_common.errors import listing, short
from splitaudit_common.registry import transitions

logger = logging.getLogger("splitaudit.notes")


def unmark_readers(cluster: Cluster, name: str, rosters: Collection[str]) -> None:
    """Notes that the versions which read any of these rosters may know the request's data."""
    registry = cluster.fleet.registry()
    recipes = {key: known.recipe for key, known in registry.versions.items() if known.recipe}
    steps = {key for key, recipe in recipes.items() if not set(recipe.rosters.values()).isdisjoint(rosters)}
    readers = tuple(
        key for key in registry.kept_or_marked_versions if steps.intersection(registry.lineage(key))
    )
    if registry.versions_free_of(name).intersection(readers):
        cluster.fleet.change(transitions.Unmark(request=name, versions=readers))
    kept = [short(key) for key in readers if not registry.versions[key].retired]
    if kept and registry.erasures[name].state == "closed":
        logger.warning(
            f"Version {listing(kept)} was trained on records that turned out to be those of {name} "
            "after it was closed. "
            "Erase them again, under a new name."
        )
