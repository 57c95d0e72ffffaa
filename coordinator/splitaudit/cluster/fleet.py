"""The nodes of a site, as site.toml lists them."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from splitaudit.cluster.client import Direct, NodeClient
from splitaudit.cluster.config import DIALS_OUT, SiteConfig, site_file
from splitaudit.cluster.registry_copy import catch_up
from splitaudit.cluster.relayed import Relayed, Tunnels
from splitaudit.cluster.tasks import Progress
from splitaudit.store.database import DATABASE_FILE, SiteDatabase
from splitaudit.store.migration import import_old_files
from splitaudit_common.config import SERVER
from splitaudit_common.documents import read_toml
from splitaudit_common.errors import InputError, IntegrityError, NodeError, listing
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.registry.tables import Registry
from splitaudit_common.registry.transitions import Transition
from splitaudit_common.rpc.channels import allow_many_connections

T = TypeVar("T")
AT_ONCE = 64  # With more at once, a call could spend its deadline behind hundreds of handshakes.


class Fleet:
    """A client for each of a site's nodes, whether or not the node is present, and the site's database."""

    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        path = site_file(path)
        self.file, self.folder = path.absolute(), path.absolute().parent
        self.config = read_toml(SiteConfig, path)
        self.keyring = Keyring.read(self.config.tls)
        self.progress: Progress = progress or (lambda label, share: None)
        self._tunnels: Tunnels | None = None
        self._commands, self._registry_read = 0, -math.inf
        self.server, self.replicas = self._client(SERVER, self.config.server), tuple(self.config.replicas)
        if DIALS_OUT in self.config.edges.values():
            self._tunnels = Tunnels(self.server)
            allow_many_connections()
        others = {**self.config.replicas, **self.config.edges}
        self.nodes = {SERVER: self.server} | {name: self._client(name, at) for name, at in others.items()}

    def _client(self, name: str, address: str) -> NodeClient:
        route = Relayed(self._tunnels, name) if address == DIALS_OUT and self._tunnels else Direct(address)
        return NodeClient(name, route, self.keyring, replica=name in self.config.replicas)

    def close(self) -> None:
        if self._tunnels:
            self._tunnels.close()
        for node in self.nodes.values():
            node.close()
        if "database" in vars(self):
            vars(self).pop("database").close()

    def edges(self, chosen: Sequence[str] = ()) -> tuple[str, ...]:
        """Returns the chosen edges, or all of them if none is chosen."""
        if unknown := [name for name in chosen if name not in self.config.edges]:
            raise InputError(f"there is no edge {unknown[0]!r}; the site has {listing(self.edges())}")
        return tuple(dict.fromkeys(chosen or self.config.edges))

    def on_each(
        self, names: Sequence[str], action: Callable[[NodeClient], T]
    ) -> dict[str, T | NodeError | IntegrityError]:
        """Calls the nodes at once. One that is away or corrupt gives its error, and stops no other."""

        def attempt(name: str) -> T | NodeError | IntegrityError:
            try:
                return action(self.nodes[name])
            except (NodeError, IntegrityError) as error:
                return error

        with ThreadPoolExecutor(AT_ONCE) as pool:
            return dict(zip(names, pool.map(attempt, names), strict=True))

    @cached_property
    def database(self) -> SiteDatabase:
        database = SiteDatabase(self.folder / DATABASE_FILE)
        import_old_files(database, self.folder)
        return database

    @contextmanager
    def in_a_command(self) -> Iterator[None]:
        """In this block the registry is read again only if some node has answered since it last was.

        Until then nothing that the command knows, and no lock that it has taken, is newer than its copy.
        """
        self._commands, self._registry_read = self._commands + 1, -math.inf
        try:
            yield
        finally:
            self._commands -= 1

    def registry(self) -> Registry:
        """Returns the coordinator's copy of the registry, once that has caught up with the server."""
        if not self._commands or any(node.last_answer >= self._registry_read for node in self.nodes.values()):
            began = time.monotonic()
            catch_up(self.server, self.database)
            self._registry_read = began
        return self.database.registry

    def change(self, transition: Transition) -> Registry:
        """Has the server apply a transition, and returns the registry as it is afterwards."""
        self.registry()  # A restored server must learn what it has lost before it decides anything.
        self._registry_read = -math.inf  # Even a call that fails may have changed it.
        self.server.apply(transition)
        return self.registry()

    def change_if_news(self, transition: Transition) -> Registry:
        """Is like `change`, but spares the server a note that would leave the site's facts as they are."""
        registry = self.registry()
        is_known = transition.changes(registry).site in (None, registry.site)
        return registry if is_known else self.change(transition)

    def unlisted(self, names: Sequence[str], registry: Registry) -> dict[str, str]:
        """Returns those of `names` that belong to the site but are not in site.toml, each with advice."""
        advice = "Copy its line from another coordinator's, or give it up with: splitaudit identity revoke"
        missing = [name for name in names if name not in self.nodes and name not in registry.site.revoked]
        return {
            name: f"{name} belongs to the site, but is not in site.toml. {advice} {name}" for name in missing
        }
