"""Reads and renews the key and the certificates of one member of a site."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from splitaudit_common.config import Credentials
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.files import read_bytes, sync_folder, write_atomically
from splitaudit_common.identity.certificates import Holder, key_pem, new_key
from splitaudit_common.identity.trust import Trust


def read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(read_bytes(path))
    except ValueError as error:
        raise InputError(f"{path} is not a PEM certificate") from error


def read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key(read_bytes(path), None)
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not an unencrypted PEM key") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{path} is not an elliptic-curve key")
    return key


def next_key_file(key: Path) -> Path:
    """Returns the file in which a new key waits until it has a certificate."""
    return key.with_name(f"{key.name}.next")


def _read_pair(files: Credentials) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey]:
    """Returns the certificate and the key that matches it, even while another process renews them.

    A new certificate is written before its key is moved into place, so the key may be in either file.
    """
    for path in (files.key, next_key_file(files.key), files.key):
        certificate = read_certificate(files.certificate)
        with suppress(*([] if path == files.key else [InputError])):
            if (key := read_key(path)).public_key() == certificate.public_key():
                return certificate, key
    raise InputError(f"{files.key} is not the key of {files.certificate}")


def _stamp(files: Credentials) -> object:
    return [(found.st_ino, found.st_mtime_ns) for found in (files.certificate.stat(), files.ca.stat())]


@dataclass(eq=False)
class Keyring:
    """Holds one member's key and certificate, and the CAs that it trusts.

    A renewal changes the fields together, and raises `edition`. Take a `copy` to use more than one field.
    """

    holder: Holder
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate
    ca: x509.Certificate  # The CA that issued `certificate`.

    def __post_init__(self) -> None:
        self.trust, self.edition = Trust.of(self.ca), 0
        self._files: Credentials | None = None
        self._stamp: object = None

    @classmethod
    def read(cls, files: Credentials) -> "Keyring":
        """Reads and checks the files, since TLS reports a wrong key, CA or clock only as "Socket closed"."""
        stamp = None
        with suppress(OSError):  # If a file is missing, reading it below gives a better error.
            stamp = _stamp(files)
        (certificate, key), trust = _read_pair(files), Trust.read(files.ca)
        try:
            holder = trust.check(certificate, datetime.now(timezone.utc))
        except IntegrityError as error:
            raise InputError(f"{files.certificate}: {error}. Check {files.ca} and the clock.") from error
        keyring = cls(holder, key, certificate, trust.issuer_of(certificate))
        keyring.trust, keyring._files, keyring._stamp = trust, files, stamp
        return keyring

    def copy(self) -> "Keyring":
        return copy.copy(self)

    def _take(self, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate, trust: Trust) -> None:
        """Replaces the fields in one step, so that no other thread sees a key with another's certificate."""
        ca, edition = trust.issuer_of(certificate), self.edition + 1
        vars(self).update(key=key, certificate=certificate, ca=ca, trust=trust, edition=edition)

    def follow(self) -> None:
        """Reloads files that another process has renewed, so that a command may outlast its certificate."""
        if self._files:
            with suppress(OSError, InputError):
                if _stamp(self._files) != self._stamp:
                    found = Keyring.read(self._files)
                    if found.holder == self.holder:
                        self._take(found.key, found.certificate, found.trust)
                    self._stamp = found._stamp

    def _settle_key(self) -> Path:
        assert self._files is not None
        waiting = next_key_file(self._files.key)
        if waiting.exists() and read_key(waiting).public_key() == self.key.public_key():
            waiting.replace(self._files.key)
            sync_folder(waiting.parent)
        return waiting

    def make_key(self) -> ec.EllipticCurvePublicKey:
        """Makes a new key, and returns its public half.

        It replaces the present key once `renew` is given its certificate.
        """
        write_atomically(self._settle_key(), key_pem(key := new_key()), 0o600)
        return key.public_key()

    def renew(self, pem: bytes, path: Path) -> None:
        """Installs a new certificate.

        It is checked first, since a node with a wrong certificate can no longer be reached to mend it.
        """
        certificate, holder = self.validated(pem)
        waiting = self._settle_key() if self._files else None
        keys = [self.key, *([read_key(waiting)] if waiting and waiting.exists() else [])]
        key = next((each for each in keys if each.public_key() == certificate.public_key()), None)
        if holder != self.holder or key is None:
            raise InputError("the new certificate is for another node or another key")
        write_atomically(path, pem)
        self._take(key, certificate, self.trust)
        if waiting:
            self._settle_key()

    def validated(self, pem: bytes) -> tuple[x509.Certificate, Holder]:
        try:
            certificate = x509.load_pem_x509_certificate(pem)
            return certificate, self.trust.check(certificate, datetime.now(timezone.utc))
        except (ValueError, IntegrityError) as error:
            raise InputError(f"the new certificate is not valid here: {error}") from error

    def adopt(self, given: Trust) -> None:
        """Trusts the given CAs, and saves them.

        A key that was replaced stays so, whatever a coordinator with an older file says.
        """
        assert self._files is not None
        trust = Trust(given.cas, {**given.replaced, **self.trust.replaced})
        if trust.issuer_of(self.certificate) != self.ca or trust.replaced_at(self.certificate):
            raise InputError("with that ca.pem it would no longer trust its own certificate")
        if trust != self.trust:
            write_atomically(self._files.ca, trust.pem())
            self._take(self.key, self.certificate, trust)
