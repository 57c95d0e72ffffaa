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


def _halves(hashes: Array) -> Array:
    return np.ascontiguousarray(hashes).view(np.uint64).reshape(-1, 2)


def _same(first: Array, second: Array) -> Array:
    return np.asarray((first[:, 0] == second[:, 0]) & (first[:, 1] == second[:, 1]))


def _places_by_sorting(held: Array, wanted: Array) -> Array:
    texts, asked = (np.ascontiguousarray(hashes).view("S16") for hashes in (held, wanted))
    order = np.argsort(texts, kind="stable")
    places = order[np.searchsorted(texts[order], asked).clip(max=len(held) - 1)]
    return np.where(texts[places] == asked, places, -1)


def places_in(held: Array, wanted: Array) -> Array:
    """Returns the first place in `held` of each wanted hash, or -1 for one that is not there.

    An erasure asks this dozens of times of all an edge's samples. Hashes are spread evenly, so a table by
    their last bits finds nearly all at once, and only those that share a cell need sorting.
    """
    result = np.full(len(wanted), -1)
    if not (len(held) and len(wanted)):
        return result
    own, asked = _halves(held), _halves(wanted)
    mask = (1 << max(12, len(held).bit_length() + 2)) - 1
    own_cells, asked_cells = (halves[:, 0].view(np.int64) & mask for halves in (own, asked))
    table = np.full(mask + 1, -1, np.int32)
    table[own_cells[::-1]] = np.arange(len(held))[::-1]  # The last write stays, and that is the first place.
    candidates = np.flatnonzero((first := table[asked_cells]) >= 0)
    is_found = _same(own.take(first[candidates], 0), asked.take(candidates, 0))
    result[candidates[is_found]] = first[candidates[is_found]]
    crowded_out, unsure = np.flatnonzero(table[own_cells] != np.arange(len(held))), candidates[~is_found]
    if len(crowded_out) and len(unsure):
        places = _places_by_sorting(held[crowded_out], wanted[unsure])
        result[unsure] = np.where(places >= 0, crowded_out[places], -1)
    return result


def among(hashes: Array, others: Array) -> Array:
    """Returns a mask that tells which of `hashes` are in `others`."""
    if len(others) > 16 * len(hashes):  # A table of the few is far quicker to make than one of the many.
        others = others[places_in(hashes, others) >= 0]
    return np.asarray(places_in(others, hashes) >= 0)


def first_places(hashes: Array) -> Array:
    """Returns the place of the first of each different hash."""
    return np.unique(_short(hashes), return_index=True)[1]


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
