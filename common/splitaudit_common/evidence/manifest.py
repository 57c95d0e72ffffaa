"""Defines the canonical description of one half, whose SHA-256 is that state's id."""

from typing import Annotated, Literal

from pydantic import Field

from splitaudit_common.config import Preprocessing, Side
from splitaudit_common.documents import Digest, Document, digest_of

Kind = Literal["parameter", "mean", "variance", "counter", "buffer"]


class TensorEntry(Document):
    """Describes one tensor of a state, and gives the hash of its bytes."""

    kind: Kind
    dtype: str
    shape: tuple[Annotated[int, Field(ge=0, lt=2**53)], ...]  # Canonical JSON cannot hold a larger integer.
    sha256: Digest

    def has_the_values_of(self, other: "TensorEntry") -> bool:
        return (self.sha256, self.dtype, self.shape) == (other.sha256, other.dtype, other.shape)


class NormSettings(Document):
    """Holds the settings of a BatchNorm layer, which change its output but are in no checkpoint."""

    epsilon: float
    momentum: float | None


class Manifest(Document):
    """Describes everything that makes a state what it is. Its digest is the state's id."""

    format: Literal[1]
    side: Side
    cut: str
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    norms: dict[str, NormSettings] = Field(default_factory=dict)
    tensors: dict[str, TensorEntry]

    def _digest_of(self, parameters: bool) -> str:
        return digest_of(
            {
                name: entry.model_dump(mode="json")
                for name, entry in self.tensors.items()
                if (entry.kind == "parameter") == parameters
            }
        )

    def theta_digest(self) -> str:
        return self._digest_of(parameters=True)

    def buffers_digest(self) -> str:
        return self._digest_of(parameters=False)


def layer_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]
