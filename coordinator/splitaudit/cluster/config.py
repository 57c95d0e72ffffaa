"""site.toml: where the nodes are, and who the coordinator is."""

from datetime import timedelta
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator, model_validator

from splitaudit.judging.questions import AuditSettings
from splitaudit_common.config import SERVER, Address, Credentials
from splitaudit_common.documents import Document, NodeName, added
from splitaudit_common.evidence.casework import Line
from splitaudit_common.identity.certificates import CA_LIFETIME, LIFETIME

SITE_FILE = "site.toml"
DIALS_OUT = "dials-out"  # An edge that has no address has this in place of one.
CA_KEY_FILE = "ca-key.pem"
CREDENTIALS = Credentials(ca=Path("ca.pem"), certificate=Path("cert.pem"), key=Path("key.pem"))


def site_file(path: Path) -> Path:
    return path / SITE_FILE if path.is_dir() else path


class SiteConfig(Document):
    """The content of site.toml."""

    format: Literal[1]
    server: Address
    organisation: Line = added("")  # Receipts give this name.
    require_approval: bool = added(False)  # A second person must then approve each request.
    require_tpm: tuple[NodeName, ...] = ()  # These nodes' attestations count only with a TPM's quote.
    # New certificates are valid for this long.
    certificate_seconds: int | None = added(None, ge=10, le=CA_LIFETIME.days * 86400)
    replicas: dict[NodeName, Address] = added({})
    edges: dict[NodeName, Literal["dials-out"] | Address] = Field(min_length=1)
    base: str = added("")  # This names the weights that were published with the model, if any were.
    tls: Credentials
    audit: AuditSettings = AuditSettings()

    @property
    def nodes(self) -> tuple[str, ...]:
        return (SERVER, *self.replicas, *self.edges)

    @property
    def lifetime(self) -> timedelta:
        return timedelta(seconds=self.certificate_seconds) if self.certificate_seconds else LIFETIME

    @field_validator("edges")
    @classmethod
    def _no_edge_is_called_server(cls, edges: dict[str, str]) -> dict[str, str]:
        if SERVER in edges:
            raise ValueError(f"an edge cannot be called {SERVER}")
        return edges

    @model_validator(mode="after")
    def _required_tpms_are_nodes(self) -> "SiteConfig":
        if unknown := set(self.require_tpm) - {SERVER, *self.replicas, *self.edges}:
            raise ValueError(f"require_tpm names {min(unknown)}, which is no node of this site")
        if both := self.replicas.keys() & {SERVER, *self.edges}:
            raise ValueError(f"{min(both)} is a replica, and another node too")
        return self
