"""Writes and reads the file of a backup.

It holds a line with the format, a salt, a nonce, a tar file under AES-256-GCM, and the cipher's tag.
"""

import os
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from shutil import copyfileobj

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.files import replacing

FAMILY = b"splitaudit-backup-"
FORMAT = FAMILY + b"2\n"
# Format 1 has the coordinator's state as separate files, which its database imports when it is first opened.
KNOWN_FORMATS = (FAMILY + b"1\n", FORMAT)
SALT_BYTES, NONCE_BYTES, TAG_BYTES = 16, 12, 16
HEADER_BYTES = len(FORMAT) + SALT_BYTES + NONCE_BYTES
MOST_BYTES = 60 << 30  # GCM allows 64 GiB under one nonce.
# A call with a path starts a file of the given size, and a call without one adds to the last file.
Add = Callable[[str, int, bytes], None]


def _cipher(secret: str, header: bytes, tag: bytes | None = None) -> Cipher[modes.GCM]:
    """Returns the cipher. Its key is derived with scrypt, since the secret may be a passphrase."""
    salt, nonce = header[len(FORMAT) : -NONCE_BYTES], header[-NONCE_BYTES:]
    key = Scrypt(salt, 32, n=2**17, r=8, p=1).derive(secret.encode())
    return Cipher(algorithms.AES(key), modes.GCM(nonce, tag))


@contextmanager
def writing(path: Path, secret: str) -> Iterator[Add]:
    """Yields a function that adds files to a new backup. No plain text touches the disk."""
    header = FORMAT + os.urandom(SALT_BYTES + NONCE_BYTES)
    encryptor = _cipher(secret, header).encryptor()
    encryptor.authenticate_additional_data(header)
    with replacing(path, 0o600) as file:

        def pad() -> None:
            file.write(encryptor.update(bytes((HEADER_BYTES - file.tell()) % tarfile.BLOCKSIZE)))

        def add(name: str, size: int, data: bytes) -> None:
            if file.tell() + size > MOST_BYTES:
                raise InputError(f"a backup is limited to {MOST_BYTES >> 30} GiB. Retire old versions.")
            if name:
                pad()
                member = tarfile.TarInfo(name)
                member.size = size
                file.write(encryptor.update(member.tobuf()))
            file.write(encryptor.update(data))

        file.write(header)
        yield add
        pad()
        file.write(encryptor.update(bytes(2 * tarfile.BLOCKSIZE)) + encryptor.finalize() + encryptor.tag)


def check_format(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    with path.open("rb") as file:
        first = file.read(len(FORMAT))
    if not first.startswith(FAMILY):
        raise InputError(f"{path} is not a backup of splitaudit")
    if first not in KNOWN_FORMATS:
        raise InputError(f"{path} has a format that this release does not know. Upgrade splitaudit.")


def unpack(path: Path, secret: str, folder: Path) -> None:
    """Unpacks a backup into `folder`. The tar file is not read until all of it has proved genuine."""
    fault = IntegrityError(f"{path} cannot be opened: this is not its key, or it is damaged or cut short")
    unread = path.stat().st_size - HEADER_BYTES - TAG_BYTES
    if unread < 0:
        raise fault
    with path.open("rb") as file, tempfile.TemporaryFile(dir=folder) as plain:
        header = file.read(HEADER_BYTES)
        tag = os.pread(file.fileno(), TAG_BYTES, HEADER_BYTES + unread)
        decryptor = _cipher(secret, header, tag).decryptor()
        decryptor.authenticate_additional_data(header)
        while data := file.read(min(unread, 1 << 20)):
            unread -= plain.write(decryptor.update(data))
        try:
            decryptor.finalize()
        except InvalidTag as error:
            raise fault from error
        plain.seek(0)
        with tarfile.open(fileobj=plain, mode="r:") as archive:
            for member in archive:
                name, content = PurePosixPath(member.name), archive.extractfile(member)
                if name.is_absolute() or ".." in name.parts or not member.isfile() or content is None:
                    raise IntegrityError(f"{path} holds {member.name!r:.80}, which no backup does")
                with replacing(folder / name, 0o600) as target:
                    copyfileobj(content, target)
