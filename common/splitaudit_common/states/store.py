"""Keeps a node's states on disk, each in one safetensors file that is named by its id."""

import importlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import safetensors

from splitaudit_common.documents import Document, digest_of, parse
from splitaudit_common.errors import InputError, IntegrityError, NodeError, short
from splitaudit_common.evidence.manifest import Manifest
from splitaudit_common.files import PARTIAL, sync_folder, write_atomically
from splitaudit_common.states.state import State, content_digest, entry_of
from splitaudit_common.states.tensors import AnyTensor

Library = Literal["torch", "numpy"]


class _Header(Document):
    format: Literal[1, 2]
    manifest: Manifest
    sample_output: tuple[float, ...]
    sample_digest: str = ""  # Without this, a flipped digit would be blamed on the model's code.


class _OptimiserHeader(Document):
    format: Literal[1]
    content: str


def serialise(
    tensors: Mapping[str, AnyTensor], metadata: dict[str, str], library: Library = "torch"
) -> bytes:
    # safetensors refuses tied and non-contiguous tensors.
    copies = {name: t.contiguous().clone() if library == "torch" else t.copy() for name, t in tensors.items()}
    return bytes(importlib.import_module(f"safetensors.{library}").save(copies, metadata))


class Store:
    """Writes states and optimisers to a node's disk, and checks each against its hashes on reading it."""

    def __init__(self, folder: Path, most_mib: float = math.inf, library: Library = "torch") -> None:
        """The tensors are those of `library`. The files are the same with either."""
        self._library = library
        self.folder, self._most_mib = folder, most_mib
        for leftover in folder.rglob(f".*{PARTIAL}"):
            leftover.unlink()

    def _path(self, shelf: str, state: str) -> Path:
        if not (len(state) == 64 and state.isalnum()):
            raise InputError(f"{state!r:.80} is not a state id")
        return self.folder / shelf / f"{state}.safetensors"

    def file_of(self, state: str) -> Path:
        return self._path("states", state)

    def __contains__(self, state: str) -> bool:
        return self._path("states", state).exists()

    def ids(self, shelf: str = "states") -> tuple[str, ...]:
        return tuple(sorted(path.stem for path in (self.folder / shelf).glob("*.safetensors")))

    def check_room(self, size: int) -> None:
        used = sum(path.stat().st_size for path in self.folder.glob("*/*.safetensors"))
        if used + size > self._most_mib * 2**20:
            raise NodeError(
                f"its states would take over {self._most_mib} MiB of disk. "
                "Retire old versions, or raise limits.store_mib in its node.toml."
            )

    def damage_to(self, state: str) -> str | None:
        try:
            self.get(state)
        except (IntegrityError, OSError) as error:
            return str(error)
        return None

    def _write(self, path: Path, tensors: Mapping[str, AnyTensor], header: Document) -> None:
        content = serialise(tensors, {"splitaudit": header.model_dump_json()}, self._library)
        write_atomically(path, content, 0o600)

    def _read(self, path: Path) -> tuple[dict[str, AnyTensor], bytes]:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = (file.metadata() or {}).get("splitaudit", "")
            tensors = importlib.import_module(f"safetensors.{self._library}").load(path.read_bytes())
            return tensors, header.encode()
        except safetensors.SafetensorError as error:
            raise IntegrityError(f"{path} is damaged: {error}") from error

    def put(self, state: State, sample_output: tuple[float, ...]) -> None:
        header = _Header(
            format=2,
            manifest=state.manifest,
            sample_output=sample_output,
            sample_digest=digest_of(sample_output),
        )
        self._write(self._path("states", state.id), state.tensors, header)

    def format_of(self, state: str) -> int:
        path = self._path("states", state)
        return parse(_Header, self._read(path)[1], f"the header of {path}", IntegrityError).format

    def get(self, state: str) -> tuple[State, tuple[float, ...]]:
        """Returns the state and its sample output. It hashes each tensor, as safetensors does not."""
        path = self._path("states", state)
        tensors, raw = self._read(path)
        header = parse(_Header, raw, f"the header of {path}", IntegrityError)
        manifest = header.manifest
        if header.sample_digest not in ("", digest_of(header.sample_output)):
            raise IntegrityError(f"{path} is damaged: its sample output does not match its hash")
        if manifest.digest() != state or set(tensors) != set(manifest.tensors):
            raise IntegrityError(f"{path} is damaged: it does not hold state {short(state)}")
        for name, entry in manifest.tensors.items():
            if entry_of(tensors[name], entry.kind) != entry:
                raise IntegrityError(f"{path} is damaged: {name} does not match its hash")
        return State(manifest, tensors), header.sample_output

    def put_optimiser(self, state: str, tensors: Mapping[str, AnyTensor]) -> None:
        header = _OptimiserHeader(format=1, content=content_digest(tensors))
        self._write(self._path("optimisers", state), tensors, header)

    def get_optimiser(self, state: str) -> dict[str, AnyTensor]:
        path = self._path("optimisers", state)
        if not path.exists():
            raise InputError(f"no optimiser is stored for state {short(state)}")
        tensors, raw = self._read(path)
        if parse(_OptimiserHeader, raw, path, IntegrityError).content != content_digest(tensors):
            raise IntegrityError(f"{path} is damaged: it does not match its hash")
        return tensors

    def drop(self, state: str, shelves: Sequence[str] = ("optimisers", "states")) -> None:
        for shelf in shelves:
            path = self._path(shelf, state)
            if path.exists():
                path.unlink()
                sync_folder(path.parent)
