"""Keeps the sums of each edge's features on the server's disk.

Two sums that differ by one record give that record's features back. So there is only ever one for each edge
and base, and an erasure deletes all but those of the new version.
"""

import threading
from collections.abc import Collection
from pathlib import Path
from typing import Literal, NamedTuple

import safetensors
import safetensors.numpy

from splitaudit_common.documents import Digest, Document, digest_of, parse
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.questions import Pair, Source
from splitaudit_common.files import sync_folder, write_atomically
from splitaudit_common.models.sums import Sums
from splitaudit_common.states.state import content_digest

_NAMES = ("products", "by_class", "counts")


class Held(NamedTuple):
    roster: str
    checksum: int  # The edge tells by this whether it still has the very features that were summed.
    sums: Sums


class _Header(Document):
    format: Literal[1]
    pair: Pair
    source: Source
    checksum: int
    content: Digest


class HeldSums:
    """A file that is damaged counts as missing, since its edge can send the sums again."""

    _lock = threading.Lock()

    def __init__(self, store: Path) -> None:
        self._folder = store / "sums"

    def _path(self, pair: Pair, edge: str) -> Path:
        return self._folder / f"{digest_of([pair.digest(), edge])}.safetensors"

    @staticmethod
    def _header(path: Path) -> _Header | None:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                return parse(_Header, (file.metadata() or {}).get("splitaudit", ""), path, IntegrityError)
        except (OSError, safetensors.SafetensorError, IntegrityError):
            return None

    def get(self, pair: Pair, edge: str) -> Held | None:
        with self._lock:
            if (header := self._header(path := self._path(pair, edge))) is None:
                return None
            tensors = safetensors.numpy.load(path.read_bytes())
        if content_digest(tensors) != header.content:
            return None
        return Held(header.source.roster, header.checksum, Sums(*(tensors[name] for name in _NAMES)))

    def put(self, pair: Pair, edge: str, held: Held) -> None:
        tensors = dict(zip(_NAMES, held.sums.tensors, strict=True))
        source = Source(edge=edge, roster=held.roster)
        header = _Header(
            format=1, pair=pair, source=source, checksum=held.checksum, content=content_digest(tensors)
        )
        content = safetensors.numpy.save(tensors, {"splitaudit": header.model_dump_json()})
        with self._lock:
            write_atomically(self._path(pair, edge), content, 0o600)

    def _headers(self) -> dict[Path, _Header | None]:
        with self._lock:
            return {path: self._header(path) for path in sorted(self._folder.glob("*"))}

    def sources(self) -> tuple[Source, ...]:
        return tuple(header.source for header in self._headers().values() if header)

    def made_by(self) -> tuple[str, ...]:
        """Returns the states whose features were summed. A damaged file is listed by its own name."""
        return tuple(header.pair.server if header else path.stem for path, header in self._headers().items())

    def keep_only(self, sources: Collection[Source], states: Collection[str]) -> None:
        """Deletes the sums of other rosters, and those that other states made."""
        for path, header in self._headers().items():
            if not (header and header.source in sources and header.pair.server in states):
                path.unlink(missing_ok=True)
                sync_folder(self._folder)
