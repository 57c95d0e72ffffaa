"""Named tokens, for programs. They are in no backup, so that no restore revives one that was revoked."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from splitaudit.cluster.config import SiteConfig, site_file
from splitaudit.cluster.site_lock import SERVICE_FOLDER
from splitaudit_common.documents import Document, checked, now, parse, read_toml
from splitaudit_common.errors import InputError
from splitaudit_common.files import sync_folder, write_atomically

Role = Literal["officer", "auditor", "operator"]
_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")


def own_folder(site: Path) -> Path:
    read_toml(SiteConfig, site_file(site))  # No folder is made beside a file that is no site.
    (folder := site_file(site).absolute().parent / SERVICE_FOLDER).mkdir(0o700, exist_ok=True)
    return folder


def digest_of_secret(secret: str) -> str:
    """Returns what is stored and looked up in place of the secret, so that timing tells nothing of it."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class NamedToken(Document):
    format: Literal[1]
    name: str
    roles: tuple[Role, ...]
    made: str
    sha256: str


class NewToken(Document):
    token: str


class Tokens(Document):
    tokens: tuple[NamedToken, ...]


class NamedTokens:
    """Keeps each token's hash in a file of its own. A token is its name, a full stop and a secret."""

    def __init__(self, site: Path) -> None:
        self._folder = own_folder(site) / "tokens"

    def _named(self, name: str) -> NamedToken | None:
        path = self._folder / f"{name}.json"
        try:
            return parse(NamedToken, path.read_bytes(), path) if _NAME.fullmatch(name) else None
        except FileNotFoundError:
            return None

    def add(self, name: str, roles: Sequence[str]) -> NewToken:
        if not _NAME.fullmatch(name):
            raise InputError(f"the name {name!r:.80} must be at most 64 small letters, digits and _ -")
        if self._named(name):
            raise InputError(f"there is already a token called {name}. Revoke it first.")
        token = f"{name}.{secrets.token_hex(32)}"
        kept = checked(
            NamedToken, format=1, name=name, roles=roles, made=now(), sha256=digest_of_secret(token)
        )
        write_atomically(self._folder / f"{name}.json", kept.to_json(), 0o600)
        return NewToken(token=token)

    def find(self, token: str) -> NamedToken | None:
        kept = self._named(token.partition(".")[0])
        return kept if kept and kept.sha256 == digest_of_secret(token) else None

    def listed(self) -> Tokens:
        names = sorted(path.stem for path in self._folder.glob("*.json"))
        return Tokens(tokens=tuple(filter(None, map(self._named, names))))

    def revoke(self, name: str) -> NamedToken:
        if (kept := self._named(name)) is None:
            raise InputError(f"there is no token {name!r:.80}")
        (self._folder / f"{name}.json").unlink()
        sync_folder(self._folder)
        return kept
