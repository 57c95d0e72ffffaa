"""Reads and writes ca.pem, which lists every CA that a site has had and the keys that it has replaced."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from cryptography import x509
from pydantic import AwareDatetime

from splitaudit_common.documents import Digest, Document, parse
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.files import read_bytes
from splitaudit_common.identity.certificates import (
    Holder,
    certificate_pem,
    check_issued,
    fingerprint,
    key_fingerprint,
)

# PEM allows text around its blocks, so other programs can still read a file that has this line.
HEADER = b"splitaudit-trust: "


class _Header(Document):
    """Holds the line of ca.pem that lists the replaced keys."""

    format: Literal[1]
    replaced: dict[Digest, AwareDatetime]


@dataclass(frozen=True)
class Trust:
    """Decides which certificates a site trusts, from its CAs and its replaced keys."""

    cas: tuple[x509.Certificate, ...]  # Every CA that the site has had, oldest first.
    # The time at which each key was replaced, by the key's fingerprint.
    replaced: Mapping[str, datetime] = field(default_factory=dict)

    @classmethod
    def of(cls, trusted: "Trusted") -> "Trust":
        return trusted if isinstance(trusted, Trust) else cls((trusted,))

    @classmethod
    def parse(cls, pem: bytes, what: object) -> "Trust":
        try:
            cas = x509.load_pem_x509_certificates(pem)
        except (ValueError, x509.InvalidVersion) as error:
            raise InputError(f"{what} is not a PEM certificate") from error
        headers = [parse(_Header, rest.splitlines()[0], what) for rest in pem.split(HEADER)[1:] if rest]
        return cls(tuple(cas), {key: time for each in headers for key, time in each.replaced.items()})

    @classmethod
    def read(cls, path: Path) -> "Trust":
        return cls.parse(read_bytes(path), path)

    def pem(self) -> bytes:
        header = HEADER + _Header(format=1, replaced=dict(self.replaced)).to_json() + b"\n"
        return b"".join(map(certificate_pem, self.cas)) + (header if self.replaced else b"")

    @property
    def has_changed(self) -> bool:
        """Returns whether a CA has been added or a key replaced since the site was made."""
        return len(self.cas) > 1 or bool(self.replaced)

    @property
    def fingerprints(self) -> str:
        """Returns the fingerprints of all the CAs, since any one of them could vouch for a forged answer."""
        return " and ".join(map(fingerprint, self.cas))

    @property
    def in_force(self) -> list[x509.Certificate]:
        return [ca for ca in self.cas if key_fingerprint(ca.public_key()) not in self.replaced]

    def roots(self) -> bytes:
        """Returns the CAs that TLS should trust, as PEM."""
        return b"".join(map(certificate_pem, self.in_force))

    def issuer_of(self, certificate: x509.Certificate) -> x509.Certificate:
        """Returns the CA that the certificate names as its issuer, or else the oldest.

        It does not test the signature, which `check` does.
        """
        return next((ca for ca in self.cas if ca.subject == certificate.issuer), self.cas[0])

    def replaced_at(self, certificate: x509.Certificate) -> datetime | None:
        """Returns when the certificate's key or its CA's key was replaced, or None if neither was."""
        if not self.replaced:
            return None
        keys = (key_fingerprint(each.public_key()) for each in (certificate, self.issuer_of(certificate)))
        return min((self.replaced[key] for key in keys if key in self.replaced), default=None)

    def check(self, certificate: x509.Certificate, moment: datetime) -> Holder:
        holder = check_issued(certificate, self.issuer_of(certificate), moment)
        # Stops a stolen key from signing for any time after its replacement.
        if (time := self.replaced_at(certificate)) and time < moment:
            raise IntegrityError(
                f"the key of {holder.name}, or of its CA, was replaced at {time:%Y-%m-%d %H:%M} UTC"
            )
        return holder


Trusted = Trust | x509.Certificate
