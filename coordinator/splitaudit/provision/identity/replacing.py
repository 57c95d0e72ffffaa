"""Replaces keys on a running site, and renews certificates when they are due.

A new CA comes in three stages, so that no two nodes ever distrust each other: all learn to trust it, all get
its certificates, and only then is the old one dropped. What is left to do is on disk between the steps.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

from cryptography import x509
from pydantic import Field

from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.config import CA_KEY_FILE, SiteConfig, site_file
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.upkeep import Upkeep
from splitaudit.provision.identity.authority import authority_in, authority_of
from splitaudit.provision.identity.certifying import (
    COORDINATOR,
    certificates_of,
    changing_keys,
    check_names,
    reissued,
    renew_own,
)
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, parse
from splitaudit_common.errors import InputError, IntegrityError, NodeError
from splitaudit_common.files import sync_folder, write_atomically
from splitaudit_common.identity.certificates import (
    Authority,
    certificate_pem,
    holder_of,
    key_fingerprint,
    key_pem,
)
from splitaudit_common.identity.keyring import next_key_file, read_certificate
from splitaudit_common.identity.trust import Trust

CA = "ca"
CHANGE_FILE = "key-change.json"


class _Change(Document):
    """Records how far a replacement has come, so that it can carry on after an interruption."""

    format: Literal[1]
    # This gives the fingerprint of each key that is to go, or "" until its holder has shown it.
    keys: dict[str, str] = Field(default_factory=dict)
    trusting: tuple[str, ...] = ()  # These nodes have the current ca.pem.
    moved: tuple[str, ...] = ()  # All the certificates of these nodes are from the newest CA.


class Replaced(Document):
    """Says which keys were replaced and which certificates renewed, and who has yet to take part."""

    replaced: tuple[str, ...] = ()
    renewed: tuple[str, ...] = ()
    # This gives the reason why each of these nodes has yet to take part.
    waiting: dict[str, str] = Field(default_factory=dict)
    shut_out: tuple[str, ...] = ()  # These nodes were away, and the new CA does not know them.
    ca_fingerprint: str

    @property
    def exit_code(self) -> int:
        return 3 if self.waiting else 0


def _key_of(certificate: x509.Certificate) -> str:
    return key_fingerprint(certificate.public_key())


def is_due(expiry: datetime, config: SiteConfig) -> bool:
    """Says whether a certificate is due for renewal.

    It is due at half of its life, so that an edge may be off for as long again. It is also due if it runs
    for twice the site's lifetime or more, as when that lifetime was shortened.
    """
    return not config.lifetime / 2 < expiry - datetime.now(timezone.utc) < config.lifetime * 2


class _Steps:
    """Takes the steps of a replacement, and saves the progress after each."""

    def __init__(self, fleet: Fleet, skip_away: bool = False) -> None:
        self.fleet, self.config, self.skip_away = fleet, fleet.config, skip_away
        self.path, self.ca_key = fleet.folder / CHANGE_FILE, fleet.folder / CA_KEY_FILE
        self.change = _Change(format=1)
        if self.path.exists():
            self.change = parse(_Change, self.path.read_bytes(), self.path, IntegrityError)
        registry = fleet.registry()
        self.failed = fleet.unlisted((*registry.site.edges, *registry.site.replicas), registry)
        self.nodes = [name for name in (*fleet.nodes, *self.failed) if name not in registry.site.revoked]
        self.replaced, self.renewed, self.shut_out = list[str](), list[str](), list[str]()

    @property
    def trust(self) -> Trust:
        return Trust.read(self.config.tls.ca)

    def note(self, **changes: Any) -> None:
        self.change = self.change.model_copy(update=changes)
        write_atomically(self.path, self.change.to_json())

    def on_each(self, names: Collection[str], action: Callable[[NodeClient], object]) -> list[str]:
        """Returns the nodes on which it worked."""

        def attempt(node: NodeClient) -> None:
            try:
                action(node)
            except InputError as refusal:
                raise NodeError(str(refusal)) from refusal

        outcomes = self.fleet.on_each([name for name in names if name not in self.failed], attempt)
        self.failed |= {name: str(error) for name, error in outcomes.items() if error}
        return [name for name, error in outcomes.items() if not error]

    def retrust(self, cas: Sequence[x509.Certificate], *gone: str) -> None:
        self.note(trusting=())
        replaced = dict.fromkeys(gone, datetime.now(timezone.utc)) | dict(self.trust.replaced)
        write_atomically(self.config.tls.ca, Trust(tuple(cas), replaced).pem())

    def spread_trust(self) -> None:
        trust, behind = self.trust, [name for name in self.nodes if name not in self.change.trusting]
        told = self.on_each(behind, lambda node: Upkeep(node).trust(trust))
        self.note(trusting=(*self.change.trusting, *told))

    def everyone(self, finished: Collection[str]) -> bool:
        remaining = [name for name in self.nodes if name not in finished]
        if self.skip_away and SERVER not in remaining:
            self.shut_out += [name for name in remaining if name not in self.shut_out]
            return True
        return not remaining

    def renew_on(self, node: NodeClient, authority: Authority) -> None:
        for old in certificates_of(self.fleet, node):
            if self.change.keys.get(node.name) == _key_of(old):
                new = authority.issue(holder_of(old), Upkeep(node).make_key(), self.config.lifetime)
            elif old.issuer != authority.certificate.subject or is_due(old.not_valid_after_utc, self.config):
                new = reissued(old, authority, self.config)
            else:
                continue
            node.renew(certificate_pem(new))
            self.renewed.append(node.name)

    def begin(self, names: Collection[str]) -> None:
        keys = {name: "" for name in names if name != CA} | self.change.keys
        if CA not in names and len(self.trust.in_force) == 1:
            authority_of(self.fleet.file)
        Upkeep(self.fleet.server).trust(self.trust)
        self.note(keys=keys)
        if CA in names and len(self.trust.in_force) == 1:
            authority = Authority.create()
            write_atomically(next_key_file(self.ca_key), key_pem(authority.key), 0o600)
            self.note(moved=())
            self.retrust([*self.trust.cas, authority.certificate])

    def learn_keys(self) -> None:
        """Notes each old key before any is replaced, so that no interruption can leave one valid."""
        shown = {COORDINATOR: _key_of(self.fleet.keyring.certificate)}
        unknown = [name for name, key in self.change.keys.items() if not key]
        self.on_each(
            {*unknown} & {*self.nodes},
            lambda node: shown.update({node.name: _key_of(certificates_of(self.fleet, node)[0])}),
        )
        keys = {name: key or shown.get(name, "") for name, key in self.change.keys.items()}
        self.note(keys={name: key for name, key in keys.items() if key or name in self.nodes})

    def switch_ca(self) -> None:
        waiting = next_key_file(self.ca_key)
        if waiting.exists() and authority_in(waiting, self.trust) and self.everyone(self.change.trusting):
            waiting.replace(self.ca_key)
            sync_folder(self.fleet.folder)

    def reissue(self) -> None:
        authority, keyring = authority_of(self.fleet.file), self.fleet.keyring
        if self.change.keys.get(COORDINATOR) == _key_of(keyring.certificate):
            new = authority.issue(keyring.holder, keyring.make_key(), self.config.lifetime)
            keyring.renew(certificate_pem(new), self.config.tls.certificate)
        elif keyring.ca != authority.certificate:
            renew_own(self.config, authority)
        moving = self.trust.in_force[1:] == [authority.certificate]
        wanted = [
            name
            for name in self.nodes
            if name in self.change.keys or (moving and name not in self.change.moved)
        ]
        renewed = self.on_each(wanted, lambda node: self.renew_on(node, authority))
        gone = {name: key for name, key in self.change.keys.items() if name not in self.failed}
        if moving:
            self.note(moved=(*self.change.moved, *renewed))
            if self.everyone(self.change.moved):
                gone[CA] = _key_of(self.trust.in_force[0])
        if gone:
            self.retrust(self.trust.cas, *gone.values())
            self.note(keys={name: key for name, key in self.change.keys.items() if name not in gone})
            self.replaced += gone

    def carry_on(self) -> None:
        self.spread_trust()
        self.learn_keys()
        self.switch_ca()
        # If the CA's key is lost, nothing can be issued until the new CA has taken over.
        if self.ca_key.exists():
            self.reissue()
        self.spread_trust()
        owing = {*self.nodes} - {*self.change.trusting, *self.shut_out}
        if not (owing or self.change.keys or len(self.trust.in_force) > 1):
            self.path.unlink()

    def result(self) -> Replaced:
        return Replaced(
            replaced=tuple(self.replaced),
            renewed=tuple(dict.fromkeys(self.renewed)),
            waiting={name: why for name, why in self.failed.items() if name not in self.shut_out},
            shut_out=tuple(self.shut_out),
            ca_fingerprint=self.trust.fingerprints,
        )


def replace(site: Path | str, names: Sequence[str] = (), skip_away: bool = False) -> Replaced:
    """Replaces the keys of the named nodes, of "coordinator" or of "ca".

    With no names, it carries an earlier replacement on.
    """
    with changing_keys(Path(site)) as config, closing(Fleet(Path(site))) as fleet:
        check_names(config, [name for name in names if name not in (CA, COORDINATOR)])
        if CA in names and CA in config.edges:
            raise InputError(
                f"{CA} is also the name of an edge. Add that device under another, and revoke this."
            )
        steps = _Steps(fleet, skip_away)
        if names:
            steps.begin(names)
        elif not steps.path.exists():
            raise InputError(f"no replacement is under way. Name a node, `{COORDINATOR}` or `{CA}`.")
        steps.carry_on()
        return steps.result()


def refuse_keys(site: Path, replaced: Mapping[str, datetime]) -> None:
    """Makes a restored site refuse the keys that were replaced after its backup was taken."""
    with changing_keys(site) as config:
        trust = Trust.read(config.tls.ca)
        if replaced.keys() - trust.replaced.keys():
            with closing(Fleet(site)) as fleet:
                steps = _Steps(fleet)
                steps.note(trusting=())
                write_atomically(config.tls.ca, Trust(trust.cas, {**replaced, **trust.replaced}).pem())
                steps.carry_on()


def renew_own_if_due(site: Path) -> bool:
    with changing_keys(site) as config:
        certificate = read_certificate(config.tls.certificate)
        # A certificate that was issued while the clock was ahead is not valid yet.
        early = certificate.not_valid_before_utc > datetime.now(timezone.utc)
        due = early or is_due(certificate.not_valid_after_utc, config)
        if due:
            renew_own(config, authority_of(site))
        return due


def keep_current(site: Path, expiries: dict[str, datetime]) -> Replaced | None:
    """Renews certificates that are due and carries any replacement on, or returns None if there is neither.

    The service calls it with the expiry dates that the reachable nodes have just shown.
    """
    with changing_keys(site) as config:
        due = {name.split()[0] for name, date in expiries.items() if is_due(date, config)} - {COORDINATOR}
        if not (due or site_file(site).with_name(CHANGE_FILE).exists()):
            return None
        with closing(Fleet(site)) as fleet:
            steps = _Steps(fleet)
            steps.failed |= {name: f"{name} is away" for name in steps.nodes if name not in expiries}
            if steps.path.exists():
                steps.carry_on()
            steps.on_each(due & {*steps.nodes}, lambda node: steps.renew_on(node, authority_of(site)))
            return steps.result()
