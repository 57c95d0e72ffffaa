"""A node asks for a certificate by showing its public key. The private key stays where it was made."""

import hashlib
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from splitaudit_common.documents import Document, NodeName, checked
from splitaudit_common.errors import InputError
from splitaudit_common.files import read_text, write_atomically
from splitaudit_common.identity.certificates import key_pem, new_key
from splitaudit_common.identity.keyring import read_key


class SigningRequest(Document):
    name: NodeName
    file: Path
    key_fingerprint: str = ""


def key_fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    info = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(info).hexdigest()


def write_request(name: str, folder: Path | str) -> SigningRequest:
    """Makes key.pem, unless the folder has one, and request.pem."""
    made, key_file = (
        checked(SigningRequest, name=name, file=Path(folder) / "request.pem"),
        Path(folder) / "key.pem",
    )
    if not key_file.exists():
        write_atomically(key_file, key_pem(new_key()), 0o600)
    key, subject = read_key(key_file), x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    request = x509.CertificateSigningRequestBuilder().subject_name(subject).sign(key, hashes.SHA256())
    write_atomically(made.file, request.public_bytes(serialization.Encoding.PEM))
    return made.model_copy(update={"key_fingerprint": key_fingerprint(key.public_key())})


def read_request(path: Path, name: str) -> ec.EllipticCurvePublicKey:
    """Only the key is taken from it. The name is the operator's choice, and the role follows from that."""
    try:
        request = x509.load_pem_x509_csr(read_text(path).encode())
        key, genuine = request.public_key(), request.is_signature_valid
        names = [str(each.value) for each in request.subject.get_attributes_for_oid(NameOID.COMMON_NAME)]
    except (ValueError, x509.InvalidVersion, UnsupportedAlgorithm) as error:
        raise InputError(f"{path} is not a PEM signing request; `identity request` makes one") from error
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise InputError(f"{path} is not for a P-256 key")
    if not genuine:
        raise InputError(f"{path} was changed after its key signed it")
    if names != [name]:
        raise InputError(f"{path} asks for the name {', '.join(names)!r:.80}, and not {name!r}")
    return key
