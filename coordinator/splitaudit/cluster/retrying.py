"""Who is present when a command starts, and what happens when a connection is lost."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from splitaudit.cluster.attesting import attest, require_present
from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.present import Cluster, leased
from splitaudit.judging.attestation import Attestation
from splitaudit_common.config import SERVER
from splitaudit_common.errors import IntegrityError, NodeError, OutageError, SilenceError
from splitaudit_common.evidence.version import Registry

T = TypeVar("T")
logger = logging.getLogger("splitaudit.notes")
SECOND_LOOK_SECONDS = 5
OUTAGE_SECONDS = 9  # with the probe that ends it, a command gives up within 15 seconds
MOST_OUTAGES = 20


def revoked_edges(fleet: Fleet, registry: Registry) -> list[str]:
    return [
        f"{edge} is revoked, but still listed here. Finish with: splitaudit identity revoke {edge}"
        for edge in fleet.config.edges
        if edge in registry.revoked
    ]


def _roll_call(fleet: Fleet, edges: Sequence[str], needed: Sequence[str], advice: str) -> Attestation:
    deadline, names = time.monotonic() + SECOND_LOOK_SECONDS, [SERVER, *edges]
    found = attest(fleet, names)
    quick = found.away and time.monotonic() < deadline  # refused, perhaps only for a moment
    if quick and _wait_for(fleet, list(found.away), deadline).keys() != found.away.keys():
        found = attest(fleet, names)
    if SERVER in found.away or set(edges) <= set(found.away):
        raise NodeError("; ".join(found.away.values()))
    if missing := [found.away[name] for name in needed if name in found.away]:
        raise NodeError("; ".join(missing) + advice)
    if found.findings:
        raise IntegrityError("; ".join(found.findings))
    return found


def _wait_for(fleet: Fleet, names: Sequence[str], deadline: float) -> Mapping[str, Exception]:
    """The nodes that still cannot work at the deadline, and why."""
    while True:
        lost = {name: error for name, error in fleet.on_each(names, NodeClient.probe).items() if error}
        # A silent link has already used up the time, in being noticed.
        if not lost or time.monotonic() > deadline or any(isinstance(e, SilenceError) for e in lost.values()):
            return lost
        time.sleep(0.2)


def run_on_present(
    fleet: Fleet,
    work: Callable[[Cluster], T],
    edges: Sequence[str] = (),
    *,
    needed: Sequence[str] = (),
    everyone: bool = False,
    nonce: str = "",
) -> T:
    """Edges that are away are left out, unless they were chosen, or `needed`, or `everyone` is.

    After a short outage `work` is called again, so it must carry on from wherever it was.
    """
    wanted, nonce = fleet.edges(edges), nonce or secrets.token_hex(32)
    advice = ". To go on with the other edges, add --skip-away." * everyone
    attestation = _roll_call(fleet, wanted, wanted if edges or everyone else needed, advice)
    away, present = attestation.away, [edge for edge in wanted if edge not in attestation.away]
    outages = 0
    while True:
        try:
            if outages:
                attestation = require_present(fleet, [SERVER, *present])
            if revoked := revoked_edges(fleet, fleet.server.read_registry()):
                raise IntegrityError("; ".join(revoked))
            with leased(fleet, attestation, away, nonce) as cluster:
                return work(cluster)
        except OutageError as error:
            # A link that timed out has been down for most of the time that it is allowed.
            patience = OUTAGE_SECONDS * (0.15 if isinstance(error, SilenceError) else 1)
            if lost := _wait_for(fleet, [SERVER, *present], time.monotonic() + patience):
                raise OutageError(str(lost.get(SERVER) or "; ".join(map(str, lost.values())))) from error
            if (outages := outages + 1) > MOST_OUTAGES:
                raise
            logger.warning(f"Carrying on after an outage: {error}")
