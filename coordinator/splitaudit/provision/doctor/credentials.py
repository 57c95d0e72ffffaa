"""The node's key and certificates: all that TLS would report only as "Socket closed"."""

import stat
from datetime import datetime
from shlex import quote

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm

from splitaudit.provision.doctor.checks import Check, failed, ok, warning
from splitaudit.provision.doctor.machine import SET_CLOCK
from splitaudit_common.config import Credentials, NodeConfig
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.identity.certificates import RENEW_WITHIN, Holder, holder_of
from splitaudit_common.identity.keyring import read_certificate, read_key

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
        certificate, ca = read_certificate(files.certificate), read_certificate(files.ca)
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
        found = f"it belongs to {holder.name} ({holder.role}), but this node is {config.name} ({config.role})"
        return failed("certificate", found, _RESTORE)
    own = _dates(certificate, moment, f"the certificate of {holder.name}", _RENEW)
    issuer = _dates(
        ca, moment, "the CA's certificate", "A CA cannot be renewed. Make a new site: splitaudit init"
    )
    return issuer if own.status != "failed" and issuer.status != "ok" else own


def _dates(certificate: x509.Certificate, moment: datetime, what: str, renew: str) -> Check:
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if moment < start:
        found = f"{what} is not valid until {start:%Y-%m-%d}, and the clock says {moment:%Y-%m-%d}"
        return failed("certificate", found, SET_CLOCK)
    if moment > end:
        found = f"{what} expired on {end:%Y-%m-%d}, if the clock is right that it is {moment:%Y-%m-%d}"
        return failed("certificate", found, renew)
    if end - moment < RENEW_WITHIN:
        return warning(
            "certificate", f"{what} expires in {(end - moment).days} days, on {end:%Y-%m-%d}", renew
        )
    return ok("certificate", f"{what} is valid until {end:%Y-%m-%d}")
