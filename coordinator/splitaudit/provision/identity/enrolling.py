"""Enrols a node's TPM with its site: the node shows the attestation key, and the CA certifies it."""

from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from splitaudit.cluster.config import SiteConfig, site_file
from splitaudit.provision.identity.site_file import authority_of
from splitaudit_common.config import SERVER, NodeConfig
from splitaudit_common.documents import read_toml
from splitaudit_common.errors import InputError
from splitaudit_common.files import read_bytes, write_atomically
from splitaudit_common.identity.certificates import Holder, certificate_pem
from splitaudit_common.identity.tpm import Tpm


def write_tpm_key(node: Path, out: Path) -> None:
    tpm = read_toml(NodeConfig, node).tpm
    if tpm is None:
        raise InputError(f'{node} needs a [tpm] table, with a line such as tcti = "device:/dev/tpmrm0"')
    info = serialization.PublicFormat.SubjectPublicKeyInfo
    write_atomically(out, Tpm(tpm.tcti).public_key().public_bytes(serialization.Encoding.PEM, info))


def enrol_tpm(site: Path, node: str, public_key: Path, out: Path) -> None:
    config = read_toml(SiteConfig, site_file(site))
    if node not in (SERVER, *config.edges):
        raise InputError(f"{site} has no node called {node!r}")
    try:
        key = serialization.load_pem_public_key(read_bytes(public_key))
    except ValueError as error:
        raise InputError(f"{public_key} is not a PEM public key") from error
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{public_key} is not an elliptic-curve key")
    holder = Holder(node, "server" if node == SERVER else "edge", tpm=True)
    write_atomically(out, certificate_pem(authority_of(site).issue(holder, key)))
