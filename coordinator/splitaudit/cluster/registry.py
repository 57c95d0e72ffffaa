"""Changing the server's registry, by compare-and-swap."""

from collections.abc import Callable
from typing import Any

from splitaudit.cluster.fleet import Fleet
from splitaudit_common.errors import NodeError, OutageError
from splitaudit_common.evidence.version import Registered, Registry


def change_registry(fleet: Fleet, change: Callable[[Registry], dict[str, Any]]) -> None:
    """`change` gives the fields to replace. It is asked again if another coordinator got in first."""
    while True:
        registry = fleet.server.read_registry()
        changed = registry.model_copy(update=change(registry))
        try:
            return fleet.server.write_registry(changed) if changed != registry else None
        except OutageError:
            raise
        except NodeError:
            if fleet.server.read_registry().generation == registry.generation:
                raise


def change_version(fleet: Fleet, name: str, change: Callable[[Registered], dict[str, Any]]) -> None:
    def of(registry: Registry) -> dict[str, Any]:
        known = registry.versions[name]
        return {"versions": registry.versions | {name: known.model_copy(update=change(known))}}

    change_registry(fleet, of)
