"""Checks the node's key, certificates and route, whose faults TLS would all report as "Socket closed"."""

import stat
from contextlib import closing
from datetime import datetime
from shlex import quote

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm

from splitaudit.cluster.client import Direct, NodeClient
from splitaudit.provision.doctor.checks import Check, failed, ok, warning
from splitaudit.provision.doctor.machine import SET_CLOCK
from splitaudit_common.config import SERVER, Credentials, NodeConfig
from splitaudit_common.errors import InputError, IntegrityError, OutageError, SilenceError, SplitAuditError
from splitaudit_common.identity.certificates import RENEW_WITHIN, Holder, holder_of
from splitaudit_common.identity.keyring import Keyring, read_certificate, read_key
from splitaudit_common.identity.trust import Trust

_RENEW = "On the coordinator: splitaudit identity renew. Once it has expired, that needs --request."
_RESTORE = "Put this node's own file there, readable by the node's user, or correct [tls] in node.toml."


def check_key(files: Credentials) -> Check:
    try:
        key, certificate = read_key(files.key), read_certificate(files.certificate)
    except InputError as error:
        return failed("key", str(error), _RESTORE)
    if key.public_key() != certificate.public_key():
        fix = (
            "Restore the key that the certificate was issued for, or have a certificate issued for this key."
        )
        return failed("key", f"{files.key} is not the key of {files.certificate}", fix)
    mode = stat.S_IMODE(files.key.stat().st_mode)
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        return warning(
            "key", f"{files.key} is open to others (mode {mode:o})", f"chmod 600 {quote(str(files.key))}"
        )
    return ok("key", "it matches the certificate, and only its owner can read it")


def check_certificate(config: NodeConfig, moment: datetime) -> Check:
    files = config.tls
    try:
        certificate = read_certificate(files.certificate)
        ca = Trust.read(files.ca).issuer_of(certificate)
        holder = holder_of(certificate)
    except (InputError, IntegrityError) as error:
        return failed("certificate", str(error), _RESTORE)
    try:
        certificate.verify_directly_issued_by(ca)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        fix = (
            "Copy ca.pem from this site's coordinator. If it is that file, the certificate is another site's."
        )
        return failed("certificate", f"{files.certificate} was not issued by the CA in {files.ca}", fix)
    if holder != Holder(config.name, config.role):
        finding = (
            f"it belongs to {holder.name} ({holder.role}), but this node is {config.name} ({config.role})"
        )
        return failed("certificate", finding, _RESTORE)
    own = _dates(certificate, moment, f"the certificate of {holder.name}", _RENEW)
    issuer = _dates(ca, moment, "the CA's certificate", "On the coordinator: splitaudit identity replace ca")
    return issuer if own.status != "failed" and issuer.status != "ok" else own


def _dates(certificate: x509.Certificate, moment: datetime, what: str, renew: str) -> Check:
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if moment < start:
        finding = f"{what} is not valid until {start:%Y-%m-%d}, and the clock says {moment:%Y-%m-%d}"
        return failed("certificate", finding, SET_CLOCK)
    if moment > end:
        finding = f"{what} expired on {end:%Y-%m-%d}, if the clock is right that it is {moment:%Y-%m-%d}"
        return failed("certificate", finding, renew)
    if end - moment < RENEW_WITHIN:
        return warning(
            "certificate", f"{what} expires in {(end - moment).days} days, on {end:%Y-%m-%d}", renew
        )
    return ok("certificate", f"{what} is valid until {end:%Y-%m-%d}")


_NETWORK = "Check `server` in node.toml, the network, and that no firewall drops that port."
# gRPC has one status for all of these, and tells them apart only in words.
_UNREACHABLE = (
    (
        ("resolving",),
        "the name in {} was not resolved",
        "Correct `server` in node.toml, give an IP address there, or add the name to /etc/hosts.",
    ),
    (
        ("connection refused",),
        "{} refused the connection",
        "Start the server, and check that its `listen` covers this address and port.",
    ),
    (("timed out", "timeout"), "{} timed out", _NETWORK),
    (
        ("handshake", "socket closed", "connection reset"),
        "{} was reached, but TLS failed",
        "Check that this is the address of this site's server, and run `splitaudit doctor` there.",
    ),
)


def check_route(address: str, keyring: Keyring, seconds: float = 6, proxy: str | None = None) -> Check:
    """Calls the server as the edge does, with the same resolver, TLS and service."""
    with closing(NodeClient(SERVER, Direct(address, proxy), keyring)) as server:
        try:
            server.probe_as_edge(seconds)
        except SilenceError:
            return failed("route", f"{address} timed out", _NETWORK)
        except OutageError as error:
            # The message repeats the address, and a host's name may hold any of the words.
            message = str(error).replace(address.rpartition(":")[0], "").lower()
            for words, finding, fix in _UNREACHABLE:
                if any(word in message for word in words):
                    return failed("route", finding.format(address), fix)
            return failed("route", str(error), _NETWORK)
        except SplitAuditError as error:
            fix = "Read the server's log. An edge that was revoked must be enrolled again, with a new key."
            why = str(error).partition(": ")[2]
            return failed("route", f"the server at {address} does not accept this edge: {why}", fix)
    return ok("route", f"the server at {address} accepts {keyring.holder.name} over mutual TLS")
