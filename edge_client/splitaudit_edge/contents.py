"""A sample's content is known by the first 16 bytes of the SHA-256 of its decoded values."""

import hashlib
from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from splitaudit_common.pictures.signatures import SIGNATURE
from splitaudit_edge.data.source import Array

HASH = np.dtype("V16")


def from_hex(texts: Iterable[str]) -> Array:
    return np.frombuffer(bytes.fromhex("".join(texts)), HASH)


def to_hex(hashes: Array) -> tuple[str, ...]:
    return tuple(content.hex() for content in hashes.tolist())


def _short(hashes: Array) -> Array:
    """Returns the first half of each hash as a number, which sorts far faster."""
    return np.ascontiguousarray(hashes).view(np.uint64)[::2]


def _begin_alike(hashes: Array, others: Array) -> Array:
    """Tells which of `hashes` share their first half with one of `others`, far faster than `np.isin`."""
    if not len(others):
        return np.zeros(len(hashes), bool)
    wanted, held = _short(hashes), np.sort(_short(others))
    return np.asarray(held[np.searchsorted(held, wanted).clip(max=len(held) - 1)] == wanted)


def among(hashes: Array, others: Array) -> Array:
    """Returns a mask that tells which of `hashes` are in `others`."""
    matches = _begin_alike(hashes, others)
    near = others[_begin_alike(others, hashes[matches])]
    matches[matches] = np.isin(hashes[matches].view("S16"), near.view("S16"))
    return matches


def first_places(hashes: Array) -> Array:
    """Returns the place of the first of each different hash."""
    return np.unique(_short(hashes), return_index=True)[1]


def places_in(held: Array, wanted: Array) -> Array:
    """Returns the first place in `held` of each wanted hash, or -1 for one that is not there."""
    if not len(held):
        return np.full(len(wanted), -1)
    order = np.argsort(_short(held), kind="stable")
    places = order[np.searchsorted(_short(held)[order], _short(wanted)).clip(max=len(held) - 1)]
    return np.where(held[places] == wanted, places, -1)


def _cipher(key: str) -> Cipher[modes.ECB]:
    """Returns a cipher that turns each hash into one block.

    An edge can decrypt what it is asked for, so a search need not encrypt every sample's hash.
    """
    return Cipher(algorithms.AES(bytes.fromhex(key)), modes.ECB())


def keyed(key: str, hashes: Array) -> tuple[str, ...]:
    return to_hex(np.frombuffer(_cipher(key).encryptor().update(hashes.tobytes()), HASH))


def unkeyed(key: str, digests: Iterable[str]) -> Array:
    return np.frombuffer(_cipher(key).decryptor().update(from_hex(digests).tobytes()), HASH)


def keyed_numbers(key: str, numbers: Array) -> tuple[str, ...]:
    """Does what `keyed` does, for the 64-bit keys by which records' ids are looked up."""
    blocks = np.zeros((len(numbers), 2), "<u8")
    blocks[:, 0] = numbers
    return keyed(key, blocks)


def unkeyed_numbers(key: str, digests: Iterable[str]) -> Array:
    return _short(unkeyed(key, digests))


def _sealer(key: str) -> AESSIV:
    return AESSIV(hashlib.sha256(f"signatures {key}".encode()).digest())


def sealed(key: str, signatures: Array) -> tuple[str, ...]:
    """Encrypts pictures' signatures. Equal ones give equal texts, so that edges can compare their lists."""
    cipher = _sealer(key)
    return tuple(cipher.encrypt(signature.tobytes(), None).hex() for signature in signatures)


def unsealed(key: str, texts: Iterable[str]) -> Array:
    cipher = _sealer(key)
    return np.frombuffer(b"".join(cipher.decrypt(bytes.fromhex(text), None) for text in texts), SIGNATURE)
