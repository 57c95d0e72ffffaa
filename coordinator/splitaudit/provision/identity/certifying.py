"""Issues new certificates for the keys that the nodes already have, in software or in a TPM."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from splitaudit.cluster.attesting import signed_measurement
from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.config import SiteConfig, site_file
from splitaudit.cluster.fleet import Fleet
from splitaudit.provision.identity.authority import authority_of, read_request
from splitaudit_common.config import Credentials, NodeConfig
from splitaudit_common.documents import Document, read_toml
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.files import locked, read_bytes, write_atomically
from splitaudit_common.identity.certificates import (
    Authority,
    Holder,
    certificate_pem,
    holder_of,
    key_fingerprint,
    public_pem,
)
from splitaudit_common.identity.keyring import next_key_file, read_certificate, read_key
from splitaudit_common.identity.tpm import Tpm
from splitaudit_common.identity.trust import Trust

COORDINATOR = "coordinator"


class Renewed(Document):
    """Says until when each new certificate is valid, and why any node did not get one."""

    until: dict[str, datetime]
    failed: dict[str, str]


def check_names(config: SiteConfig, names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in config.nodes]:
        raise InputError(f"the site has no node called {unknown[0]!r:.80}")


def _issue(
    site: Path | str, name: str, key: ec.EllipticCurvePublicKey, tpm: bool = False
) -> x509.Certificate:
    config = read_toml(SiteConfig, site_file(Path(site)))
    check_names(config, [name])
    if key_fingerprint(key) in Trust.read(config.tls.ca).replaced:
        raise InputError("that key has been replaced. Delete key.pem on the device, and make a new request.")
    holder = Holder(name, "edge" if name in config.edges else "server", tpm)
    return authority_of(Path(site)).issue(holder, key, config.lifetime)


def certificates_of(fleet: Fleet, node: NodeClient) -> list[x509.Certificate]:
    """Has the node sign an attestation, and returns its certificate, and then its TPM's if it has one."""
    signed, _ = signed_measurement(fleet, node, secrets.token_hex(32))
    return [
        x509.load_pem_x509_certificate(part.certificate.encode()) for part in (signed, signed.quote) if part
    ]


def reissued(old: x509.Certificate, authority: Authority, config: SiteConfig) -> x509.Certificate:
    key = old.public_key()
    assert isinstance(key, ec.EllipticCurvePublicKey)
    return authority.issue(holder_of(old), key, config.lifetime)


def renew_own(config: SiteConfig, authority: Authority) -> x509.Certificate:
    """Renews the coordinator's certificate from the files alone, since the old one may have expired."""
    own = authority.issue(
        Holder(COORDINATOR, "coordinator"), own_key(config.tls).public_key(), config.lifetime
    )
    write_atomically(config.tls.certificate, certificate_pem(own))
    return own


def own_key(files: Credentials) -> ec.EllipticCurvePrivateKey:
    """Returns the coordinator's key, after finishing any replacement of it that was interrupted."""
    waiting = next_key_file(files.key)
    if (
        waiting.exists()
        and read_key(waiting).public_key() == read_certificate(files.certificate).public_key()
    ):
        waiting.replace(files.key)
    return read_key(files.key)


@contextmanager
def changing_keys(site: Path) -> Iterator[SiteConfig]:
    """Holds a lock, so that only one command, or the service, changes keys at a time."""
    config = read_toml(SiteConfig, site_file(site))
    with locked(site_file(site).with_name(".keys.lock")):
        yield config


def renew(site: Path | str, names: Sequence[str] = ()) -> Renewed:
    """Renews the certificates of the named nodes or "coordinator", or of all if none is named.

    Running nodes take theirs with no restart.
    """

    def renew_on(node: NodeClient) -> datetime:
        if node.name in revoked:
            raise NodeError(f"{node.name} is revoked")
        own, *tpm = (reissued(old, authority, config) for old in certificates_of(fleet, node))
        node.renew(certificate_pem(own))
        for certificate in tpm:
            node.renew(certificate_pem(certificate))
        return own.not_valid_after_utc

    with changing_keys(Path(site)) as config:
        authority, until = authority_of(Path(site)), {}
        nodes = [name for name in names or config.nodes if name != COORDINATOR]
        check_names(config, nodes)
        if not names or COORDINATOR in names:
            until[COORDINATOR] = renew_own(config, authority).not_valid_after_utc
        with closing(Fleet(Path(site))) as fleet:
            revoked = fleet.registry().site.revoked if nodes else {}
            outcomes = fleet.on_each(nodes, renew_on)
    return Renewed(
        until=until | {name: result for name, result in outcomes.items() if isinstance(result, datetime)},
        failed={name: str(result) for name, result in outcomes.items() if not isinstance(result, datetime)},
    )


def renew_from_request(site: Path | str, name: str, request: Path | str, out: Path | str) -> Renewed:
    """Certifies a node that cannot be reached, because its certificate has expired or its key is lost."""
    check_names(read_toml(SiteConfig, site_file(Path(site))), [name])
    certificate = _issue(site, name, read_request(Path(request), name))
    write_atomically(Path(out), certificate_pem(certificate))
    return Renewed(until={name: certificate.not_valid_after_utc}, failed={})


def write_tpm_key(node: Path, out: Path) -> None:
    tpm = read_toml(NodeConfig, node).tpm
    if tpm is None:
        raise InputError(f'{node} needs a [tpm] table, with a line such as tcti = "device:/dev/tpmrm0"')
    write_atomically(out, public_pem(Tpm(tpm.tcti).public_key()))


def enrol_tpm(site: Path, node: str, public_key: Path, out: Path) -> None:
    check_names(read_toml(SiteConfig, site_file(site)), [node])
    try:
        key = serialization.load_pem_public_key(read_bytes(public_key))
    except ValueError as error:
        raise InputError(f"{public_key} is not a PEM public key") from error
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{public_key} is not an elliptic-curve key")
    write_atomically(out, certificate_pem(_issue(site, node, key, tpm=True)))
