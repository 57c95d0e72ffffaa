"""Describes node.toml, which has all that a node needs to build its half of the model and find its peers."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from splitaudit_common.documents import Document, LocalPath, NodeName, added, digest_of

Side = Literal["edge", "server"]
Role = Literal["edge", "server", "coordinator"]
# An image's transparency is blended onto white or black, used as the whole picture ("only"), or dropped.
Alpha = Literal["white", "black", "only", "drop"]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]
SequenceKind = Literal["text", "sound"]
# With "auto", a node has torch and hands what it can to ONNX Runtime. With "onnx-audits" it hands over only
# audits, and with "torch" nothing. With "onnx", an edge has no torch at all.
RuntimeName = Literal["auto", "onnx-audits", "torch", "onnx"]
SERVER = "server"
BUILT_IN_DATA = ("digits", "cifar10")
OLDEST_TORCH = (2, 4, 1)
OWN_MARK_KEY = Path("store/marks.key")


def fault_in_torch(release: str) -> str:
    """Returns why this release of torch is not supported, or an empty string if it is.

    Only its numbers are compared, since NVIDIA's builds have names such as 2.5.0a0+872d972e41.
    """
    if tuple(map(int, re.findall(r"\d+", release)[:3])) >= OLDEST_TORCH:
        return ""
    return f"torch {release} is older than {'.'.join(map(str, OLDEST_TORCH))}, the oldest that is supported"


def _host_and_port(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError("an address is HOST:PORT, such as 192.0.2.7:7001")
    return address


def _proxy(url: str) -> str:
    if not re.fullmatch(r"http://([^@/]+@)?[^@/]+:\d+/?", url):
        raise ValueError("a proxy is http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT")
    return url


def _subject_pattern(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"it is no regular expression: {error}") from error
    if pattern and groups != 1:
        raise ValueError(r"it needs one pair of brackets, around the person's id, as in cust(\d+)_")
    return pattern


Address = Annotated[str, AfterValidator(_host_and_port)]
Proxy = Annotated[str, AfterValidator(_proxy)]


class Processor(Document):
    """Names the code that was published with a model to prepare its images, so that no hub is needed."""

    name: str = Field(pattern=r"^(timm|\w+ImageProcessor\w*)$")  # Any but `timm` is a class of transformers.
    settings: str  # This is JSON, which only that library reads.


class Preprocessing(Document):
    """Images are resized, cropped at the centre to `shape`, scaled to 0..1 and normalised."""

    shape: tuple[PositiveInt, ...]
    # The model takes raw content, and no setting for images applies.
    sequence: SequenceKind | None = added(None)
    columns: tuple[str, ...] = added(())  # Every edge reads these columns of its table, in this order.
    processor: Processor | None = added(None)  # It resizes and crops, in place of `resize`.
    interpolation: Interpolation = added("bilinear")
    bgr: bool = added(False)  # The channels are reversed, before `mean` and `std` apply.
    # The size to resize to: either the shorter side, or the height and the width.
    resize: tuple[PositiveInt, ...] = Field((), max_length=2)
    mean: tuple[float, ...] = ()
    std: tuple[PositiveFloat, ...] = ()
    exif: bool = added(False)  # Whether a photo is turned upright, as its EXIF orientation says.
    alpha: Alpha | None = added(None)
    # The values of black and of white, in images of over 8 bits.
    pixel_range: tuple[float, float] | None = added(None)
    # The values that become 0 and 1, in arrays that are no images. Without it they are used as they are.
    array_range: tuple[float, float] | None = added(None)

    @model_validator(mode="after")
    def _black_is_below_white(self) -> "Preprocessing":
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError("pixel_range is the value of black, and then the larger value of white")
        return self

    @model_validator(mode="after")
    def _one_value_for_each_channel(self) -> "Preprocessing":
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (0, 1, self.shape[0]):
                raise ValueError(f"{name} has {len(values)} values for {self.shape[0]} channels")
        return self


class ModelConfig(Document):
    """Says how to build the model, where to cut it, and what its inputs and classes are."""

    source: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    cut: str
    output: str = added("")  # The place of the class scores, if the model has several outputs.
    classes: tuple[str, ...] = Field(min_length=2)
    preprocessing: Preprocessing


class DataConfig(Document):
    """Says where an edge's data is, and how much of it is held out for testing."""

    source: str
    holdout: float | None = Field(None, gt=0, lt=1)
    holdout_seed: int = Field(0, ge=0)
    # Several edges may be given one data set: each then trains on every `shards`-th sample.
    shard: int = Field(0, ge=0)
    shards: PositiveInt = 1
    # The column of a table, or the part of a factory's samples, that holds the label.
    label_column: str = added("")
    input_columns: tuple[str, ...] = added(())  # A table has its text, or its numbers, in these.
    # One of these says whose each record is: a regular expression for its path, or a column's heading.
    subject_pattern: Annotated[str, AfterValidator(_subject_pattern)] = added("")
    subject_column: str = added("")
    # A testbed refuses data with any fault, since its figures would cover only the rest. A site carries on.
    strict: bool = added(False)

    @model_validator(mode="after")
    def _shard_exists(self) -> "DataConfig":
        if self.shard >= self.shards:
            raise ValueError(f"shard counts from 0, so it must be less than shards ({self.shards})")
        return self

    @model_validator(mode="after")
    def _one_source_of_subjects(self) -> "DataConfig":
        if self.subject_pattern and self.subject_column:
            raise ValueError("give subject_pattern or subject_column, and not both")
        return self


class Credentials(Document):
    """Names the files that a member of the site needs for TLS and for signing."""

    ca: LocalPath
    certificate: LocalPath
    key: LocalPath


class TpmConfig(Document):
    """Says how tpm2-tools reaches the node's TPM."""

    tcti: str = Field(min_length=1)


class Limits(Document):
    """A node refuses work that would pass one of these limits, and goes on serving."""

    # The size of one batch or one state, counting any zeros that were left out on the wire.
    message_mib: int = Field(2048, ge=1, le=2048)
    scratch_mib: PositiveInt = 4096  # The size of the states that one command has in memory.
    store_mib: PositiveInt = 16384  # The size of the stored states and optimisers.
    jobs: PositiveInt = 32
    # The memory for all audits and measurements at once. If they need more, they take turns.
    job_mib: PositiveInt = added(2048)


class NodeConfig(Document):
    """Holds the contents of node.toml."""

    format: Literal[1]
    name: NodeName
    role: Side
    listen: Address | None = None  # An edge with no address to listen on dials out to the server.
    server: Address | None = None  # The address of the primary server, which an edge or a replica needs.
    replicas: dict[NodeName, Address] = added({})  # The addresses at which an edge reaches the replicas.
    proxy: Proxy | None = None  # The proxy through which an edge reaches every server.
    store: LocalPath
    device: str = "cpu"
    runtime: RuntimeName = added("auto")
    threads: PositiveInt | None = None
    # When an edge compresses the activations that it sends.
    compression: Literal["auto", "always", "never"] = "auto"
    methods: tuple[str, ...] = ()
    previews: bool = added(False)  # An officer may see small previews of the look-alikes on this edge.
    # The edge marks what it trains on, with the key in this file. It makes the file if there is none.
    marks: LocalPath | None = None
    limits: Limits = Limits()
    tls: Credentials
    tpm: TpmConfig | None = None
    model: ModelConfig
    data: DataConfig | None = None

    @model_validator(mode="after")
    def _edge_has_data_and_a_server(self) -> "NodeConfig":
        if self.role == "edge" and (self.server is None or self.data is None):
            raise ValueError("an edge needs `server` and a [data] table")
        if self.role == "server" and self.listen is None:
            raise ValueError("a server needs `listen`")
        if self.is_replica and self.server is None:
            raise ValueError("a replica needs `server`, the address of the primary")
        return self

    @model_validator(mode="after")
    def _only_an_edge_does_without_torch(self) -> "NodeConfig":
        if self.runtime == "onnx" and (self.role != "edge" or self.device != "cpu" or self.methods):
            raise ValueError('runtime = "onnx" is for an edge that computes on its CPU, and has no `methods`')
        return self

    @property
    def is_replica(self) -> bool:
        return self.role == "server" and self.name != SERVER

    @property
    def socket(self) -> str:
        """Returns the address on which the node listens.

        An edge that dials out has a socket that only its own machine can reach.
        """
        return self.listen or f"unix-abstract:splitaudit-{digest_of(ascii(self.store.resolve()))[:32]}"
