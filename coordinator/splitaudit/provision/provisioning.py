"""`init` makes a CA, and a complete folder for the coordinator and for each node."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from splitaudit.cluster.config import CA_KEY_FILE, DIALS_OUT, SITE_FILE, SiteConfig
from splitaudit.provision.blueprints import require_fit_for_an_edge, write_blueprint
from splitaudit.provision.identity.authority import enrol
from splitaudit.provision.inventory import EdgeHost, Host, Inventory, on_loopback
from splitaudit.provision.options import Setup
from splitaudit.provision.resolving import Resolved, first_look, resolve
from splitaudit_common.config import (
    BUILT_IN_DATA,
    OWN_MARK_KEY,
    SERVER,
    Credentials,
    DataConfig,
    ModelConfig,
    NodeConfig,
    RuntimeName,
    Side,
)
from splitaudit_common.documents import Document, checked, now, read_toml, write_toml
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.description import DataOutline
from splitaudit_common.evidence.questions import Initialise, Pair
from splitaudit_common.evidence.version import Registered, SiteFacts, Version
from splitaudit_common.files import printable_name, printable_source, write_atomically
from splitaudit_common.identity import certificates
from splitaudit_common.identity.trust import Trust
from splitaudit_common.models.half import Half
from splitaudit_common.models.hugging_face import save_configuration
from splitaudit_common.node.derivations import initialised
from splitaudit_common.node.lease import Lease, Scratch
from splitaudit_common.node.node import Node
from splitaudit_common.registry.tables import REGISTRY_FILE, Changes, Registry
from splitaudit_common.runtimes.torch_runtime import TorchRuntime
from splitaudit_common.user_code import HUGGING_FACE, anchored, import_root, is_onnx, split_reference

FIRST_TAG = "initial"


class NewSite(Document):
    site: Path
    nodes: dict[str, Path]  # This gives the path of each node's node.toml.
    version: str
    cut: str
    ca_fingerprint: str
    notes: tuple[str, ...]


def _located(source: str) -> str:
    """Makes a local path absolute, since a node may be started from any folder."""
    if source in BUILT_IN_DATA:
        return source
    path = Path(source).expanduser()
    is_factory = split_reference(source)[0] and not path.exists()
    return anchored(source, Path.cwd()) if is_factory else str(path.absolute())


def _data_of(setup: Setup, inventory: Inventory) -> dict[str, DataConfig]:
    """Returns each edge's data. Edges with none of their own share the training samples of `--data`."""
    sharing = [edge.name for edge in inventory.edges if edge.data is None]
    if sharing and not setup.data and len(sharing) < len(inventory.edges):
        raise InputError(f"{sharing[0]} has no `data` in the inventory. Add it there, or give --data.")
    source = _located(str(setup.data or "digits"))
    shards = {name: setup.data_config(source, shard, len(sharing)) for shard, name in enumerate(sharing)}
    return {
        edge.name: edge.with_own_subjects(setup.data_config(edge.data) if edge.data else shards[edge.name])
        for edge in inventory.edges
    }


def _outline(setup: Setup, data: dict[str, DataConfig], strict: bool) -> DataOutline | None:
    given = [_located(str(setup.data))] if setup.data else []
    at_hand = [
        config.source
        for config in data.values()
        if config.source in BUILT_IN_DATA or Path(config.source).exists()
    ]
    if given or at_hand:
        source = (given + at_hand)[0]
        own = next((config for config in data.values() if config.source == source), setup.data_config(source))
        subjects = {"subject_pattern": own.subject_pattern, "subject_column": own.subject_column}
        return first_look(setup.replacing(**subjects), source, strict=strict)
    if not (setup.classes and (setup.resize or setup.crop)):
        raise InputError(
            "no edge's data is on this machine. Give a sample as --data, or --classes and --resize."
        )
    return None


def _copy_code(reference: str, folder: Path) -> str:
    """Copies a model's file, and the neighbours that it imported, so that the node's folder is complete."""
    if reference.startswith(HUGGING_FACE):
        # The configuration is saved, since an edge may be unable to reach the hub.
        save_configuration(reference.removeprefix(HUGGING_FACE), folder / "model")
        return f"{HUGGING_FACE}./model"
    if is_onnx(reference):
        (folder / "model").mkdir(parents=True)
        return f"model/{Path(shutil.copy(reference, folder / 'model')).name}"
    place, name = split_reference(reference)
    if not place.endswith(".py"):
        return reference
    file = Path(place).expanduser().absolute()
    root = import_root(file)
    copies = {file.relative_to(root): file}
    for module_name, module in list(sys.modules.items()):
        path = Path(vars(module).get("__file__") or "") if module else Path()
        top = module_name.split(".")[0]
        for base in (root, file.parent, Path.cwd()):
            # The module's name must match too, since a virtual environment may lie in the same folder.
            if path.is_relative_to(base / top) or path == base / f"{top}.py":
                copies[path.relative_to(root if base == file.parent else base)] = path
    for relative, source in copies.items():
        (folder / "model" / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / "model" / relative)
    return f"model/{file.relative_to(root)}:{name}"


def _key_of_marks(setup: Setup) -> Path | None:
    """Returns where an edge has its key. One of its own is made on the device, and so never leaves it."""
    if isinstance(setup.marks, bool):
        return OWN_MARK_KEY if setup.marks else None
    if not (key := setup.marks.expanduser().absolute()).is_file():
        raise InputError(f"there is no file {setup.marks}. Give the key that `splitaudit mark` made.")
    return key


def _first_states(setup: Setup, resolved: Resolved, halves: dict[Side, Half]) -> dict[Side, Scratch]:
    tensors, _ = resolved.load(halves, setup)
    if setup.checkpoint is None:
        return {side: initialised(half, Initialise()) for side, half in halves.items()}
    return {
        side: Scratch(half.adopt(half_tensors), "import", note=printable_name(setup.checkpoint))
        for (side, half), half_tensors in zip(halves.items(), tensors, strict=True)
    }


@dataclass
class _Builder:
    """Writes the folders of a new site, with their keys, configurations and first states."""

    folder: Path
    setup: Setup
    resolved: Resolved
    inventory: Inventory
    portable: bool
    testbed: bool

    def __post_init__(self) -> None:
        self.authority = certificates.Authority.create()
        self.replicas = self.inventory.server.others(
            [host.address for host in (self.inventory.server, *self.inventory.edges)]
        )
        self.addresses = {name: host.address for name, host in self.replicas.items()}
        self.halves = self.resolved.halves()
        self.runtimes = {side: TorchRuntime(half) for side, half in self.halves.items()}
        self.states = _first_states(self.setup, self.resolved, self.halves)
        self.version = Version.of(Pair(**{side: scratch.state.id for side, scratch in self.states.items()}))

    def enrol(self, holder: certificates.Holder, folder: Path) -> Credentials:
        return enrol(self.authority, holder, folder, Trust.of(self.authority.certificate))

    def _runtime_of(self, host: Host) -> RuntimeName:
        is_an_edge = isinstance(host, EdgeHost)
        wanted = (host.runtime if isinstance(host, EdgeHost) else None) or self.setup.runtime
        if wanted == "torch" or (wanted == "onnx" and is_an_edge):
            return wanted
        # A testbed's checkpoints will be served by plain PyTorch, so `verify` must measure them in that.
        return "onnx-audits" if self.testbed else "auto"

    def _first_state_of(self, side: Side, runtime: RuntimeName) -> Scratch:
        first = self.states[side]
        # An edge with no code could not build a seeded start again, as an auditor would ask it to.
        return Scratch(first.state, "import", note="untrained") if first.fact and runtime == "onnx" else first

    def node(self, name: str, host: Host, data: DataConfig | None = None) -> None:
        side: Side = "edge" if data else "server"
        folder, model = self.folder / name, self.resolved.config
        runtime = self._runtime_of(host)
        if runtime == "onnx":
            require_fit_for_an_edge(self.runtimes[side].blueprint)
            write_blueprint(self.runtimes[side].blueprint, folder)
            source = printable_source(model.source)
        else:
            source = _copy_code(model.source, folder) if self.portable else anchored(model.source, Path.cwd())
        config = checked(
            NodeConfig,
            format=1,
            name=name,
            role=side,
            listen=host.listening(),
            server=None if name == SERVER else self.inventory.server.address,
            replicas=self.addresses if data else {},
            proxy=host.proxy if isinstance(host, EdgeHost) else None,
            store=Path("store"),
            device=host.device or ("cpu" if runtime == "onnx" else self.setup.device),
            runtime=runtime,
            methods=tuple(
                anchored(method, Path.cwd()) for method in self.setup.methods if data and runtime != "onnx"
            ),
            tls=self.enrol(certificates.Holder(name, side), folder),
            model=model.model_copy(update={"source": source}),
            data=data,
            marks=_key_of_marks(self.setup) if data else None,
        )
        write_toml(config, folder / "node.toml")
        node, lease = Node(read_toml(NodeConfig, folder / "node.toml"), self.runtimes[side]), Lease("")
        node.keep(lease.add(self._first_state_of(side, runtime)), lease)
        node.activate([self.version], expected=[])

    def site(self) -> None:
        origin = f"import {printable_name(self.setup.checkpoint)}" if self.setup.checkpoint else "untrained"
        name, first = self.version.digest(), Registered(version=self.version, created=now(), origin=origin)
        facts = SiteFacts(
            tags={FIRST_TAG: name},
            replicas=tuple(self.replicas),
            edges=tuple(edge.name for edge in self.inventory.edges if len(self.inventory.edges) > 1),
        )
        with closing(Registry.open(self.folder / SERVER / "store" / REGISTRY_FILE)) as registry:
            registry.write(Changes(facts, {name: first}))
        write_atomically(self.folder / CA_KEY_FILE, certificates.key_pem(self.authority.key), 0o600)
        config = SiteConfig(
            format=1,
            server=self.inventory.server.address,
            replicas=self.addresses,
            edges={edge.name: edge.address or DIALS_OUT for edge in self.inventory.edges},
            base=self.setup.published_weights,
            tls=self.enrol(certificates.Holder("coordinator", "coordinator"), self.folder),
        )
        write_toml(config, self.folder / SITE_FILE)


def write_site(
    folder: Path | str,
    setup: Setup,
    inventory: Path | None = None,
    portable: bool = True,
    testbed: bool = False,
    amend: Callable[[Path, ModelConfig], list[str]] = lambda *_: [],
) -> NewSite:
    """Writes a new site into `folder`, whole or not at all. `portable` copies the model's code.

    A `testbed` is for measuring, so it reads the data as plain PyTorch would, and refuses any fault in it.
    `amend` may change the site's files before they take their place, and returns notes for the user.
    """
    folder = Path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty, and may hold a site's keys. Choose a new folder.")
    hosts = read_toml(Inventory, inventory) if inventory else on_loopback(setup.edges)
    data = {name: config.replacing(strict=testbed) for name, config in _data_of(setup, hosts).items()}
    if setup.exif is None:
        setup = setup.replacing(exif=not testbed)
    outline = _outline(setup, data, strict=testbed)
    resolved = resolve(setup, outline)
    notes = list(resolved.notes)
    # A testbed leaves the data's warnings out, since its result reports them.
    if outline and portable:
        notes += outline.warnings
    if resolved.config.source.startswith(HUGGING_FACE) and portable and not setup.checkpoint:
        solving = "run `train --solve`, or " if setup.published_weights else ""
        notes.append(
            f"The model starts untrained. For its own weights, {solving}add --checkpoint {setup.model}."
        )
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        builder = _Builder(Path(draft), setup, resolved, hosts, portable, testbed)
        for name, host in {SERVER: hosts.server, **builder.replicas}.items():
            builder.node(name, host)
        for edge in hosts.edges:
            builder.node(edge.name, edge, data[edge.name])
        builder.site()
        notes += amend(Path(draft), resolved.config)
        for made in sorted(Path(draft).iterdir(), key=lambda path: path.name == SITE_FILE):
            made.rename(folder / made.name)
    return NewSite(
        site=folder / SITE_FILE,
        nodes={name: folder / name / "node.toml" for name in (SERVER, *builder.replicas, *data)},
        version=builder.version.digest(),
        cut=resolved.config.cut,
        ca_fingerprint=certificates.fingerprint(builder.authority.certificate),
        notes=tuple(notes),
    )
