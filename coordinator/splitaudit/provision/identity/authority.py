"""Reads the site's CA and the nodes' signing requests, issues credentials, and edits site.toml."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from splitaudit.cluster.config import CA_KEY_FILE, CREDENTIALS, SiteConfig, site_file
from splitaudit_common.config import Credentials
from splitaudit_common.documents import Document, NodeName, checked, read_toml
from splitaudit_common.errors import InputError
from splitaudit_common.files import read_text, write_atomically
from splitaudit_common.identity.certificates import (
    LIFETIME,
    Authority,
    Holder,
    certificate_pem,
    key_fingerprint as key_fingerprint,
    key_pem,
    new_key,
)
from splitaudit_common.identity.keyring import read_key
from splitaudit_common.identity.trust import Trust


class SigningRequest(Document):
    name: NodeName
    file: Path
    key_fingerprint: str = ""


def write_request(name: str, folder: Path | str) -> SigningRequest:
    """Makes key.pem, unless the folder has one, and request.pem."""
    made = checked(SigningRequest, name=name, file=Path(folder) / "request.pem")
    key_file = Path(folder) / "key.pem"
    if not key_file.exists():
        write_atomically(key_file, key_pem(new_key()), 0o600)
    key = read_key(key_file)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    request = x509.CertificateSigningRequestBuilder().subject_name(subject).sign(key, hashes.SHA256())
    write_atomically(made.file, request.public_bytes(serialization.Encoding.PEM))
    return made.model_copy(update={"key_fingerprint": key_fingerprint(key.public_key())})


def read_request(path: Path, name: str) -> ec.EllipticCurvePublicKey:
    """Returns the key of a signing request for `name`. Nothing else in it goes into a certificate."""
    try:
        request = x509.load_pem_x509_csr(read_text(path).encode())
        key, genuine = request.public_key(), request.is_signature_valid
        names = [
            str(attribute.value) for attribute in request.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
        ]
    except (ValueError, x509.InvalidVersion, UnsupportedAlgorithm) as error:
        raise InputError(f"{path} is not a PEM signing request; `identity request` makes one") from error
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise InputError(f"{path} is not for a P-256 key")
    if not genuine:
        raise InputError(f"{path} was changed after its key signed it")
    if names != [name]:
        raise InputError(f"{path} asks for the name {', '.join(names)!r:.80}, and not {name!r}")
    return key


def authority_in(key_file: Path, trust: Trust) -> Authority | None:
    key = read_key(key_file)
    return next((Authority(key, ca) for ca in trust.in_force if ca.public_key() == key.public_key()), None)


def authority_of(site: Path) -> Authority:
    ca = read_toml(SiteConfig, site_file(site)).tls.ca
    key_file = site_file(site).parent / CA_KEY_FILE
    authority = authority_in(key_file, Trust.read(ca))
    if authority is None:
        raise InputError(f"{key_file} is not the key of {ca}")
    return authority


def enrol(
    authority: Authority,
    holder: Holder,
    folder: Path,
    trust: Trust,
    lifetime: timedelta = LIFETIME,
) -> Credentials:
    key, files = new_key(), CREDENTIALS
    write_atomically(folder / files.ca, trust.pem())
    write_atomically(folder / files.key, key_pem(key), 0o600)
    certificate = authority.issue(holder, key.public_key(), lifetime)
    write_atomically(folder / files.certificate, certificate_pem(certificate))
    return files


@contextmanager
def editing(site: Path) -> Iterator[Any]:
    """Yields site.toml to be changed, and then writes it back with its comments and order kept."""
    # This import waits until it is needed, because an edge's light install lacks it.
    import tomlkit

    path = site_file(site).resolve()
    document = tomlkit.parse(read_text(path))
    yield document
    write_atomically(path, tomlkit.dumps(document), path.stat().st_mode & 0o777)
