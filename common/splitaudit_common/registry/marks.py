"""A version's marks, in its field `without`, name the requests whose data it does not know.

The transitions keep one rule: once a request has been purged, every version has its mark or is retired.
"""

from collections.abc import Collection, Mapping, Sequence

from splitaudit_common.evidence.version import Registered, SiteFacts


def marked(version: Registered, requests: Sequence[str]) -> Registered:
    lacking = tuple(name for name in dict.fromkeys(requests) if name not in version.without)
    return version.replacing(without=version.without + lacking) if lacking else version


def unmarked(version: Registered, requests: Collection[str]) -> Registered:
    if not any(name in version.without for name in requests):
        return version
    return version.replacing(without=tuple(name for name in version.without if name not in requests))


def retired(version: Registered, site: SiteFacts, time: str) -> Registered:
    """Returns the version as retired. Its marks go, unless a receipt may yet have to judge a copy of it."""
    is_copied = version.version.digest() in site.copied_versions
    return version.replacing(retired=version.retired or time, without=version.without if is_copied else ())


def after_purge(
    versions: Mapping[str, Registered],
    requests: Sequence[str],
    spared: Collection[str],
    site: SiteFacts,
    time: str,
) -> dict[str, Registered]:
    """Marks the `spared` versions as free of these requests' data, and retires every other."""
    return {
        key: marked(version, requests) if key in spared else unmarked(retired(version, site, time), requests)
        for key, version in versions.items()
    }
