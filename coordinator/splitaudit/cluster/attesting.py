"""Asks nodes what they serve, and checks that each log carries on from where it was last seen."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone

from cryptography import x509

from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.fleet import Fleet
from splitaudit.judging.attestation import Attestation, Attested
from splitaudit.judging.evidence import open_testimony
from splitaudit.store.database import LogHead
from splitaudit_common.config import SERVER
from splitaudit_common.errors import IntegrityError, NodeError, OutageError
from splitaudit_common.evidence.answers import Measurement
from splitaudit_common.identity.signing import Signed
from splitaudit_common.registry.transitions import NoteHeads
from splitaudit_common.states.provenance import GENESIS, Entry, follow_chain


def has_moved_on(fleet: Fleet, node: str, head: str) -> bool:
    """Tells whether any coordinator has seen the node's log end anywhere but at `head`."""
    database = fleet.database
    here = "" if database.has_broken_log(node) else database.log_heads().get(node, (0, GENESIS))[1]
    return {here, fleet.registry().site.heads.get(node, head)} != {head}


def _remember(fleet: Fleet, heads: dict[str, LogHead], broken: set[str], server_away: bool) -> None:
    """Saves where each log ends. While a request is open, other coordinators learn it from the registry."""
    seen = fleet.database.log_heads()
    fleet.database.note_log_heads(heads)
    fleet.database.note_log_heads({name: seen.get(name, (0, GENESIS)) for name in broken}, broken=True)
    shared = {name: head for name, (_, head) in heads.items() if name != SERVER} | dict.fromkeys(broken, "")
    if shared and not server_away:
        with suppress(NodeError):
            fleet.server.apply(NoteHeads(heads=shared))


def attested_log(node: NodeClient, now: Measurement, since: LogHead = (0, GENESIS)) -> tuple[Entry, ...]:
    """Returns the entries after `since`, once they are shown to lead from there to the attested head."""
    length, head = since
    if now.log_length < length:
        raise IntegrityError(
            f"the log of {node.name} was cut short: it had {length} entries, and has {now.log_length}"
        )
    entries = node.log(length)[: now.log_length - length] if now.log_length > length else []
    what = f"the log of {node.name}"
    if (length + len(entries), follow_chain(entries, length, head, what)) != (now.log_length, now.log_head):
        raise IntegrityError(f"{what} was rewritten: it does not lead to the head that {node.name} signed")
    return tuple(entries)


def signed_measurement(fleet: Fleet, node: NodeClient, nonce: str) -> tuple[Signed, Measurement]:
    signed = node.attest(nonce)
    testimony = open_testimony(signed, fleet.keyring.trust, nonce, nonce, datetime.now(timezone.utc))
    answers = [fact.answer for fact in testimony.facts]
    if testimony.node != node.name or len(answers) != 1 or not isinstance(answers[0], Measurement):
        raise IntegrityError(f"{node.name} did not answer with a measurement of itself")
    # Stops a node whose software key was stolen, or whose TPM was switched off.
    if node.name in fleet.config.require_tpm and signed.quote is None:
        raise IntegrityError(f"{node.name} signed with a software key, but site.toml requires its TPM")
    return signed, answers[0]


def attest(fleet: Fleet, names: Sequence[str], accept_logs: Sequence[str] = ()) -> Attestation:
    """Asks these nodes what they serve, and reports those that are away or whose answers are false.

    The logs of the nodes in `accept_logs` are taken as they are now, as is needed after a restore from a
    backup.
    """
    if not names:
        return Attestation(nodes={})
    seen, nonce = fleet.database.log_heads(), secrets.token_hex(32)
    heads: dict[str, LogHead] = {}
    attested: dict[str, Attested] = {}

    def ask(node: NodeClient) -> None:
        signed, measurement = signed_measurement(fleet, node, nonce)
        attested[node.name] = Attested(signer="tpm" if signed.quote else "software", measurement=measurement)
        since = None if node.name in accept_logs else seen.get(node.name)
        attested_log(node, measurement, since or (0, GENESIS))
        heads[node.name] = (measurement.log_length, measurement.log_head)

    outcomes = fleet.on_each(names, ask)
    broken = {name for name, error in outcomes.items() if isinstance(error, IntegrityError)}
    _remember(fleet, heads, broken, isinstance(outcomes.get(SERVER), NodeError))
    return Attestation(
        nodes={name: attested[name] for name in names if name in attested and name not in fleet.replicas},
        replicas={name: attested[name] for name in fleet.replicas if name in attested},
        away={name: str(error) for name, error in outcomes.items() if isinstance(error, NodeError)},
        findings=tuple(str(error) for error in outcomes.values() if isinstance(error, IntegrityError)),
    )


def require_present(fleet: Fleet, names: Sequence[str]) -> Attestation:
    """Attests these nodes, and fails if one is away or has lied. What they serve may still have drifted."""
    attestation = attest(fleet, names)
    if attestation.away:
        raise OutageError("; ".join(attestation.away.values()))
    if attestation.findings:
        raise IntegrityError("; ".join(attestation.findings))
    return attestation


def expiry_dates(fleet: Fleet, attestation: Attestation) -> dict[str, datetime]:
    """Returns when the coordinator's certificate expires, and each one that signed `attestation`."""
    dates = {"coordinator": fleet.keyring.certificate.not_valid_after_utc}
    for name in attestation.everyone:
        signed = fleet.nodes[name].last_attestation
        assert signed is not None
        for holder, part in ((name, signed), (f"{name} (TPM)", signed.quote)):
            if part:
                dates[holder] = x509.load_pem_x509_certificate(part.certificate.encode()).not_valid_after_utc
    return dates
