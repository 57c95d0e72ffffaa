"""New certificates for the keys that the nodes already have, in software or in a TPM."""

import secrets
from collections.abc import Sequence
from contextlib import closing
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
from splitaudit_common.config import SERVER, NodeConfig
from splitaudit_common.documents import Document, read_toml
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.files import read_bytes, write_atomically
from splitaudit_common.identity.certificates import Holder, certificate_pem, holder_of
from splitaudit_common.identity.keyring import read_key
from splitaudit_common.identity.tpm import Tpm

COORDINATOR = "coordinator"


class Renewed(Document):
    until: dict[str, datetime]
    failed: dict[str, str]


def _check_names(config: SiteConfig, names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in (SERVER, *config.replicas, *config.edges)]:
        raise InputError(f"the site has no node called {unknown[0]!r:.80}")


def _holder(site: Path | str, name: str, tpm: bool = False) -> Holder:
    _check_names(config := read_toml(SiteConfig, site_file(Path(site))), [name])
    return Holder(name, "edge" if name in config.edges else "server", tpm)


def renew(site: Path | str, names: Sequence[str] = ()) -> Renewed:
    """Of these nodes or "coordinator", or of all. Running nodes take theirs with no restart."""
    config, authority = read_toml(SiteConfig, site_file(Path(site))), authority_of(Path(site))
    nodes = [name for name in names or (SERVER, *config.replicas, *config.edges) if name != COORDINATOR]
    _check_names(config, nodes)
    until = {}
    if not names or COORDINATOR in names:  # first, since it may have expired
        own = authority.issue(Holder(COORDINATOR, "coordinator"), read_key(config.tls.key).public_key())
        write_atomically(config.tls.certificate, certificate_pem(own))
        until[COORDINATOR] = own.not_valid_after_utc

    def renew_on(node: NodeClient) -> datetime:
        if node.name in revoked:
            raise NodeError(f"{node.name} is revoked")
        signed, _ = signed_measurement(fleet, node, secrets.token_hex(32))
        old = x509.load_pem_x509_certificate(signed.certificate.encode())
        key = old.public_key()
        assert isinstance(key, ec.EllipticCurvePublicKey)
        new = authority.issue(holder_of(old), key)
        node.renew(certificate_pem(new))
        return new.not_valid_after_utc

    with closing(Fleet(Path(site))) as fleet:
        revoked = fleet.registry().revoked if nodes else {}
        outcomes = fleet.on_each(nodes, renew_on)
    return Renewed(
        until=until | {name: each for name, each in outcomes.items() if isinstance(each, datetime)},
        failed={name: str(each) for name, each in outcomes.items() if not isinstance(each, datetime)},
    )


def renew_from_request(site: Path | str, name: str, request: Path | str, out: Path | str) -> Renewed:
    """For a node that cannot be reached because its certificate has already expired."""
    holder, key = _holder(site, name), read_request(Path(request), name)
    certificate = authority_of(Path(site)).issue(holder, key)
    write_atomically(Path(out), certificate_pem(certificate))
    return Renewed(until={name: certificate.not_valid_after_utc}, failed={})


def write_tpm_key(node: Path, out: Path) -> None:
    tpm = read_toml(NodeConfig, node).tpm
    if tpm is None:
        raise InputError(f'{node} needs a [tpm] table, with a line such as tcti = "device:/dev/tpmrm0"')
    info = serialization.PublicFormat.SubjectPublicKeyInfo
    write_atomically(out, Tpm(tpm.tcti).public_key().public_bytes(serialization.Encoding.PEM, info))


def enrol_tpm(site: Path, node: str, public_key: Path, out: Path) -> None:
    holder = _holder(site, node, tpm=True)
    try:
        key = serialization.load_pem_public_key(read_bytes(public_key))
    except ValueError as error:
        raise InputError(f"{public_key} is not a PEM public key") from error
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{public_key} is not an elliptic-curve key")
    write_atomically(out, certificate_pem(authority_of(site).issue(holder, key)))
