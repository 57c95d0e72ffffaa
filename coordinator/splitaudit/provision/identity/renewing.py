"""New certificates for the keys that the nodes already have."""

import secrets
from collections.abc import Sequence
from contextlib import closing
from datetime import datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from splitaudit.cluster.attesting import signed_measurement
from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.config import SiteConfig, site_file
from splitaudit.cluster.fleet import Fleet
from splitaudit.provision.identity.signing_requests import read_request
from splitaudit.provision.identity.site_file import authority_of
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, read_toml
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.certificates import Holder, certificate_pem, holder_of
from splitaudit_common.identity.keyring import read_key

COORDINATOR = "coordinator"


class Renewed(Document):
    until: dict[str, datetime]
    failed: dict[str, str]


def _check_names(config: SiteConfig, names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in (SERVER, *config.edges)]:
        raise InputError(f"the site has no node called {unknown[0]!r:.80}")


def renew(site: Path | str, names: Sequence[str] = ()) -> Renewed:
    """Of these nodes or "coordinator", or of all. Running nodes take theirs with no restart."""
    config, authority = read_toml(SiteConfig, site_file(Path(site))), authority_of(Path(site))
    nodes = [name for name in names or (SERVER, *config.edges) if name != COORDINATOR]
    _check_names(config, nodes)
    until = {}
    if not names or COORDINATOR in names:  # first, since it may have expired
        own = authority.issue(Holder(COORDINATOR, "coordinator"), read_key(config.tls.key).public_key())
        write_atomically(config.tls.certificate, certificate_pem(own))
        until[COORDINATOR] = own.not_valid_after_utc

    def renew_on(node: NodeClient) -> datetime:
        if node.name in revoked:
            raise NodeError(f"{node.name} is revoked")
        old = x509.load_pem_x509_certificate(
            signed_measurement(fleet, node, secrets.token_hex(32))[0].certificate.encode()
        )
        key = old.public_key()
        assert isinstance(key, ec.EllipticCurvePublicKey)
        new = authority.issue(holder_of(old), key)
        node.renew(certificate_pem(new))
        return new.not_valid_after_utc

    with closing(Fleet(Path(site))) as fleet:
        revoked = fleet.server.read_registry().revoked if nodes else {}
        outcomes = fleet.on_each(nodes, renew_on)
    return Renewed(
        until=until | {name: each for name, each in outcomes.items() if isinstance(each, datetime)},
        failed={name: str(each) for name, each in outcomes.items() if not isinstance(each, datetime)},
    )


def renew_from_request(site: Path | str, name: str, request: Path | str, out: Path | str) -> Renewed:
    """For a node that cannot be reached because its certificate has already expired."""
    _check_names(read_toml(SiteConfig, site_file(Path(site))), [name])
    holder, key = Holder(name, "server" if name == SERVER else "edge"), read_request(Path(request), name)
    certificate = authority_of(Path(site)).issue(holder, key)
    write_atomically(Path(out), certificate_pem(certificate))
    return Renewed(until={name: certificate.not_valid_after_utc}, failed={})
