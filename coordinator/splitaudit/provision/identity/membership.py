"""Adds an edge to a running site, or shuts one out."""

import re
import shutil
from contextlib import closing
from pathlib import Path

from splitaudit.cluster.config import CREDENTIALS, DIALS_OUT
from splitaudit.cluster.fleet import Fleet
from splitaudit.provision.blueprints import require_fit_for_an_edge, write_blueprint
from splitaudit.provision.identity.authority import authority_of, editing, key_fingerprint, read_request
from splitaudit.provision.inventory import RESERVED, EdgeHost
from splitaudit_common.config import OWN_MARK_KEY, SERVER, DataConfig, NodeConfig
from splitaudit_common.documents import Document, checked, write_toml
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.blueprint import Blueprint
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.certificates import Holder, certificate_pem
from splitaudit_common.registry import transitions
from splitaudit_common.user_code import HUGGING_FACE


class Joined(Document):
    name: str
    folder: Path
    key_fingerprint: str
    notes: tuple[str, ...]


def _check_free(fleet: Fleet, host: EdgeHost, folder: Path) -> None:
    if host.name in fleet.registry().site.revoked:
        raise InputError(f"{host.name} was revoked, and its name cannot be used again")
    if host.name in (*RESERVED, *fleet.nodes, *fleet.registry().site.replicas):
        raise InputError(
            f"the name {host.name} is taken. For a new certificate, use: splitaudit identity renew"
        )
    if other := next((name for name, node in fleet.nodes.items() if node.address == host.address), None):
        raise InputError(f"{host.address} is the address of {other}")
    if (folder / "node.toml").exists():
        raise InputError(f"{folder} already holds a node.toml. Choose another folder with --out.")


def _blueprint_of_an_edge(fleet: Fleet) -> Blueprint:
    """Asks an edge and not the server, whose graph might pass the samples themselves across the cut."""
    faults = []
    for edge in fleet.edges():
        try:
            blueprint = fleet.nodes[edge].read_blueprint()
        except NodeError as error:
            faults.append(str(error))
        else:
            require_fit_for_an_edge(blueprint)
            return blueprint
    raise NodeError(f"a new edge on ONNX Runtime gets its half from another edge: {'; '.join(faults[:3])}")


def add_edge(
    site: Path | str,
    name: str,
    request: Path | str,
    *,
    address: str | None = None,
    proxy: str | None = None,
    data: str,
    holdout: float | None = None,
    subject_pattern: str = "",
    subject_column: str = "",
    marks: bool = False,
    device: str = "cpu",
    runtime: str = "auto",
    server: str | None = None,
    out: Path | str | None = None,
) -> Joined:
    """Writes all that the edge needs but its key. `data` and `server` are as that device sees them.

    Without an `address`, it dials out.
    """
    host = checked(EdgeHost, name=name, address=address, proxy=proxy, runtime=runtime)
    source = checked(
        DataConfig,
        source=data,
        holdout=holdout,
        subject_pattern=subject_pattern,
        subject_column=subject_column,
    )
    key, authority = read_request(Path(request), name), authority_of(Path(site))
    with closing(Fleet(Path(site))) as fleet:
        folder = Path(out) if out else fleet.folder / name
        _check_free(fleet, host, folder)
        model = fleet.server.read_model()
        blueprint = _blueprint_of_an_edge(fleet) if runtime == "onnx" else None
        fleet.change(transitions.Enlist(edges=(*fleet.edges(), name)))
    files, notes = CREDENTIALS, []
    if blueprint:
        write_blueprint(blueprint, folder)
    elif ".py:" in model.source or model.source.startswith(HUGGING_FACE):
        model = model.model_copy(
            update={"source": re.sub(rf"^{HUGGING_FACE}/.*", f"{HUGGING_FACE}./model", model.source)}
        )
        if code := next(filter(Path.is_dir, (fleet.folder / node / "model" for node in fleet.nodes)), None):
            shutil.copytree(code, folder / "model", dirs_exist_ok=True)
        else:
            # Code is never sent between nodes, so the operator must copy it.
            notes.append(f"Copy the `model` folder of the {SERVER}, or of any edge, beside its node.toml.")
    config = checked(
        NodeConfig,
        format=1,
        name=name,
        role="edge",
        listen=host.listening(),
        server=server or fleet.config.server,
        replicas=fleet.config.replicas,
        proxy=proxy,
        store=Path("store"),
        device=device,
        runtime=runtime,
        tls=files,
        model=model,
        data=source,
        marks=OWN_MARK_KEY if marks else None,
    )
    write_atomically(folder / files.ca, fleet.keyring.trust.pem())
    issued = authority.issue(Holder(name, "edge"), key, fleet.config.lifetime)
    write_atomically(folder / files.certificate, certificate_pem(issued))
    write_toml(config, folder / "node.toml")
    with editing(Path(site)) as document:
        document["edges"][name] = address or DIALS_OUT
    return Joined(name=name, folder=folder, key_fingerprint=key_fingerprint(key), notes=tuple(notes))


class Revoked(Document):
    name: str
    since: str


def revoke(site: Path | str, name: str, destroyed: bool = False) -> Revoked:
    """Revokes a node by name, and so all its certificates. The server refuses its very next message.

    With `destroyed`, the operator says that its disk is wiped, so that receipts need not name it any more.
    """
    with closing(Fleet(Path(site))) as fleet:
        registry = fleet.registry()
        if name not in (*registry.site.revoked, *registry.site.replicas, *registry.site.edges):
            fleet.edges([name])
        if fleet.edges() == (name,):
            raise InputError(f"{name} is the site's only edge. Add another before you revoke it.")
        since = fleet.change(transitions.Revoke(node=name, destroyed=destroyed)).site.revoked[name]
    with editing(Path(site)) as document:
        for table in ("edges", "replicas"):
            document.get(table, {}).pop(name, None)
        if name in document.get("require_tpm", ()):
            document["require_tpm"].remove(name)
    return Revoked(name=name, since=since)
