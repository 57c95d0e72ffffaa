"""Every change that an erasure request makes to the server's registry.

Each transition is a pure function from the registry to the fields that are to change, and is given to
`Fleet.change_registry`. That calls it again if another coordinator wrote first.

A version's `without` names the requests whose data it does not know. The transitions keep one rule: once a
request has been purged, every version either has that mark or is retired.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from splitaudit_common.documents import now
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.version import ErasureRequest, Registered, Registry

Changes = dict[str, Any]
Versions = Mapping[str, Registered]


def named_request(registry: Registry, name: str) -> ErasureRequest:
    if name not in registry.erasures:
        known = f"The site has {listing([*registry.erasures])}." if registry.erasures else "None was opened."
        raise InputError(f"there is no erasure request {name!r:.80}. {known}")
    return registry.erasures[name]


def open_request(registry: Registry, name: str) -> ErasureRequest:
    """Returns the request of this name, which must be open."""
    request = named_request(registry, name)
    if request.state != "open":
        raise InputError(f"erasure request {name} is {request.state}")
    return request


def _marked(version: Registered, names: Sequence[str]) -> Registered:
    return version.replacing(without=tuple(dict.fromkeys((*version.without, *names))))


def _unmarked(version: Registered, names: Collection[str]) -> Registered:
    return version.replacing(without=tuple(name for name in version.without if name not in names))


def versions_after_purge(versions: Versions, names: Sequence[str], spared: Collection[str]) -> Versions:
    """Marks the `spared` versions as free of these requests' data, and retires every other."""
    return {
        key: _marked(version, names)
        if key in spared
        else _unmarked(version, names).replacing(retired=version.retired or now())
        for key, version in versions.items()
    }


def file(registry: Registry, name: str, request: ErasureRequest) -> Changes:
    return {"erasures": registry.erasures | {name: request}}


def withdraw(registry: Registry, name: str, request: ErasureRequest) -> Changes:
    """Lists as cancelled a request that was never filed, so that no restore can bring it back."""
    return {"erasures": {name: request.replacing(state="cancelled")} | registry.erasures}


def amend(registry: Registry, changes: Mapping[str, Mapping[str, object]]) -> Changes:
    """Changes fields of open requests. `changes` is by each request's name."""
    amended = {name: open_request(registry, name).replacing(**fields) for name, fields in changes.items()}
    return {"erasures": registry.erasures | amended}


def annotate(registry: Registry, changes: Mapping[str, Mapping[str, object]]) -> Changes:
    """Is like `amend`, for facts that may come to light after a request has closed."""
    noted = {name: named_request(registry, name).replacing(**fields) for name, fields in changes.items()}
    return {"erasures": registry.erasures | noted}


def unmark(registry: Registry, name: str, versions: Collection[str]) -> Changes:
    """Notes that these versions may know a request's data after all."""
    return {
        "versions": registry.versions | {key: _unmarked(registry.versions[key], [name]) for key in versions}
    }


def commit(registry: Registry, names: Sequence[str], version: str, deleting: Collection[str]) -> Changes:
    """Notes that the logs show `version` to be free of the requests' data, and which originals are to go."""
    changes = {name: {"version": "", "delete_originals": name in deleting} for name in names}
    marked = {version: _marked(registry.versions[version], names)}
    return amend(registry, changes) | {"versions": registry.versions | marked}


def retire(registry: Registry, names: Sequence[str], spared: Collection[str]) -> Changes:
    """Retires every version but the `spared`. A rollback that was under way has nowhere left to go."""
    return {"versions": versions_after_purge(registry.versions, names, spared), "rolling_back_to": ""}


def close(registry: Registry, opened: Mapping[str, str], version: str) -> Changes:
    """Closes the requests in `opened`, which has the time of opening that each one's receipt gives."""
    changes = {name: {"state": "closed", "version": version, "opened": time} for name, time in opened.items()}
    return amend(registry, changes)


def close_on_tests(registry: Registry, name: str, version: str) -> Changes:
    """Closes a request that was taken step by step. Only the verified `version` keeps its mark."""
    others = [key for key in registry.versions if key != version]
    return close(registry, {name: open_request(registry, name).opened}, version) | unmark(
        registry, name, others
    )
