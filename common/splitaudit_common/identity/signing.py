"""Makes and checks DSSE envelopes, which are signed with ECDSA P-256 and SHA-256."""

import base64
from datetime import datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from splitaudit_common.documents import Document
from splitaudit_common.errors import IntegrityError
from splitaudit_common.identity.certificates import Holder, certificate_pem, fingerprint, holder_of
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.identity.trust import Trust, Trusted


class Signature(Document):
    keyid: str  # The SHA-256 fingerprint of the signer's certificate.
    sig: str


class Envelope(Document):
    """Holds a payload and its signatures, under the field names that DSSE specifies."""

    payloadType: str
    payload: str
    signatures: tuple[Signature, ...]


class Quote(Document):
    """Holds a TPM's signature over the SHA-256 of an envelope's payload."""

    message: str
    signature: str
    certificate: str


class Signed(Document):
    """Holds an envelope with its signer's certificate and, if the signer has a TPM, a quote."""

    envelope: Envelope
    certificate: str
    quote: Quote | None = None


def encode(content: bytes) -> str:
    return base64.b64encode(content).decode()


def decode(text: str) -> bytes:
    """Decodes base64. DSSE allows the URL-safe alphabet too, whose writers often leave the padding out."""
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except ValueError as error:
        raise IntegrityError("an envelope holds broken base64") from error


def _pre_authentication(kind: str, payload: bytes) -> bytes:
    return b"DSSEv1 %d %b %d %b" % (len(kind.encode()), kind.encode(), len(payload), payload)


def sign(keyring: Keyring, kind: str, payload: bytes) -> Signed:
    keyring = keyring.copy()
    raw = keyring.key.sign(_pre_authentication(kind, payload), ec.ECDSA(hashes.SHA256()))
    signature = Signature(keyid=fingerprint(keyring.certificate), sig=encode(raw))
    envelope = Envelope(payloadType=kind, payload=encode(payload), signatures=(signature,))
    return Signed(envelope=envelope, certificate=certificate_pem(keyring.certificate).decode())


def check_signature(
    pem: str, signature: bytes, message: bytes, ca: Trusted, moment: datetime
) -> x509.Certificate:
    try:
        certificate = x509.load_pem_x509_certificate(pem.encode())
        holder = Trust.of(ca).check(certificate, moment)
        key = certificate.public_key()
    except (ValueError, TypeError, KeyError, x509.InvalidVersion, UnsupportedAlgorithm) as error:
        raise IntegrityError("a signer's certificate cannot be read") from error
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise IntegrityError(f"the key of {holder.name} is not an elliptic-curve key")
    try:
        key.verify(signature, message, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature as error:
        raise IntegrityError(f"the signature of {holder.name} does not match what it covers") from error
    return certificate


def open_signed(signed: Signed, kind: str, ca: Trusted, moment: datetime) -> tuple[Holder, bytes]:
    """Returns the signer and the payload, if the signature and its certificate are valid at `moment`."""
    envelope = signed.envelope
    # Stops a signature that was made for one purpose from being shown for another.
    if envelope.payloadType != kind:
        raise IntegrityError(f"an envelope has the payload type {envelope.payloadType!r:.80}, not {kind}")
    # Stops a dropped signature from passing as "no bad signature".
    if len(envelope.signatures) != 1:
        raise IntegrityError(f"an envelope has {len(envelope.signatures)} signatures, not one")
    payload, signature = decode(envelope.payload), envelope.signatures[0]
    message = _pre_authentication(kind, payload)
    certificate = check_signature(signed.certificate, decode(signature.sig), message, ca, moment)
    if signature.keyid != fingerprint(certificate):
        raise IntegrityError("a signature names another key than the one that made it")
    return holder_of(certificate), payload
