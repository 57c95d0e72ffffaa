"""Makes and checks the site's CA, and certificates that say who their holder is and in which role."""

import hashlib
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import cast, get_args

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from splitaudit_common.config import Role
from splitaudit_common.errors import IntegrityError

CA_LIFETIME = timedelta(days=7305)
LIFETIME = timedelta(days=825)
RENEW_WITHIN = timedelta(days=60)
# A Raspberry Pi has no battery clock, and may boot into the past.
BACKDATING = timedelta(days=30)
_TPM_KEY = "splitaudit-tpm"


@dataclass(frozen=True)
class Holder:
    """Says whom a certificate was issued to."""

    name: str
    role: Role
    tpm: bool = False  # The key is a TPM's attestation key, and signs only quotes.

    @property
    def hostname(self) -> str:
        """Returns the name that TLS checks in place of the address, so that addresses may change."""
        return f"{self.name}.{self.role}.splitaudit"


def new_key() -> ec.EllipticCurvePrivateKey:
    # gRPC cannot shake hands with Ed25519.
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    pkcs8 = serialization.PrivateFormat.PKCS8
    return key.private_bytes(serialization.Encoding.PEM, pkcs8, serialization.NoEncryption())


def certificate_pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.PEM)


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def key_fingerprint(key: CertificatePublicKeyTypes) -> str:
    info = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(info).hexdigest()


def public_pem(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def _builder(
    subject: x509.Name, key: ec.EllipticCurvePublicKey, lifetime: timedelta
) -> x509.CertificateBuilder:
    moment = datetime.now(timezone.utc)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(moment - BACKDATING)
        .not_valid_after(moment + lifetime)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _key_usage(ca: bool) -> x509.KeyUsage:
    """Returns the key usage extension, without which strict verifiers such as Python 3.13's refuse a CA."""
    return x509.KeyUsage(
        digital_signature=not ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=ca,
        crl_sign=ca,
        encipher_only=False,
        decipher_only=False,
    )


@dataclass(frozen=True)
class Authority:
    """Holds a CA's key and certificate, and issues certificates with them."""

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def create(cls) -> "Authority":
        key = new_key()
        label = (
            # The key is in the name, since a site may come to have several CAs.
            f"splitaudit site CA {key_fingerprint(key.public_key())[:12]}"
        )
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, label)])
        builder = _builder(name, key.public_key(), CA_LIFETIME).issuer_name(name)
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        return cls(key, builder.add_extension(_key_usage(ca=True), critical=True).sign(key, hashes.SHA256()))

    def issue(
        self, holder: Holder, key: ec.EllipticCurvePublicKey, lifetime: timedelta = LIFETIME
    ) -> x509.Certificate:
        subject = [
            x509.NameAttribute(NameOID.COMMON_NAME, holder.name),
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, holder.role),
            *([x509.NameAttribute(NameOID.TITLE, _TPM_KEY)] if holder.tpm else []),
        ]
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        return (
            _builder(x509.Name(subject), key, lifetime)
            .issuer_name(self.certificate.subject)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(ca=False), critical=True)
            .add_extension(issuer, critical=False)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(holder.hostname)]), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .sign(self.key, hashes.SHA256())
        )


def holder_of(certificate: x509.Certificate) -> Holder:
    fields = {attribute.oid: str(attribute.value) for attribute in certificate.subject}
    role = fields.get(NameOID.ORGANIZATIONAL_UNIT_NAME)
    if role not in get_args(Role) or NameOID.COMMON_NAME not in fields:
        raise IntegrityError("a certificate names no splitaudit role")
    return Holder(fields[NameOID.COMMON_NAME], cast(Role, role), fields.get(NameOID.TITLE) == _TPM_KEY)


def check_dates(certificate: x509.Certificate, moment: datetime, whose: str) -> None:
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not start <= moment <= end:
        raise IntegrityError(
            f"the certificate of {whose} is valid from {start:%Y-%m-%d} to {end:%Y-%m-%d}, "
            f"and not at {moment:%Y-%m-%d %H:%M} UTC"
        )


def check_issued(certificate: x509.Certificate, ca: x509.Certificate, moment: datetime) -> Holder:
    holder = holder_of(certificate)
    try:
        certificate.verify_directly_issued_by(ca)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm) as error:
        raise IntegrityError(f"the certificate of {holder.name} was not issued by the trusted CA") from error
    check_dates(certificate, moment, holder.name)
    check_dates(ca, moment, "the CA")
    return holder
