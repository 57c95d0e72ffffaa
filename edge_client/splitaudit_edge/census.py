"""A census tells which trained samples cannot be told from the records of an open request.

A request names records as they are today. A training may have read one in an earlier form, under another
name or even on another edge, and no hash connects the two. So when an edge is told of a request it lists the
samples that it has, and the trained ones that it no longer has. A model that read any of those that have gone
may know the record, and is trained again.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from splitaudit_common.errors import IntegrityError
from splitaudit_edge.contents import among
from splitaudit_edge.data.source import Array
from splitaudit_edge.rosters import ROW, Rosters, name_of


def take_census(present: Array, rosters: Iterable[Array]) -> Array:
    """Returns a census in the form of a roster, in which `erased` marks the samples that have gone."""
    gone = [roster["hash"][~among(roster["hash"], present)] for roster in rosters]
    hashes = np.concatenate([present, np.unique(np.concatenate([present[:0], *gone]))])
    census = np.zeros(len(hashes), ROW)
    census["hash"] = hashes
    census["erased"][len(present) :] = True
    return census


def present_at(census: Array) -> Array:
    return np.asarray(census["hash"][~census["erased"]])


def may_be_the_record(census: Array, hashes: Array, present: Array, moved: bool) -> Array:
    """Tells for each of `hashes` whether it might be another form of a record that the request names.

    A sample that has come back stands beside the named record, and so is no earlier form of it. But once a
    named record has itself `moved`, anything that was not here when the request came may be that record.
    """
    if moved:
        return ~among(hashes, present_at(census))
    gone = census["hash"][census["erased"]]
    return among(hashes, gone[~among(gone, present)])


class Censuses:
    """Stores the censuses of open requests. Requests that saw the same data share one file."""

    def __init__(self, folder: Path) -> None:
        self._files, self._folder = Rosters(folder), folder

    def put(self, census: Array) -> str:
        self._files.put(census)
        return name_of(census)

    def get(self, name: str) -> Array:
        if (census := self._files.get(name)) is None:
            raise IntegrityError(f"{self._folder} lacks a file. Cancel the request, and open it again.")
        return census

    def keep_only(self, names: Iterable[str]) -> None:
        for name in set(self._files.names()) - set(names):
            self._files.drop(name)
