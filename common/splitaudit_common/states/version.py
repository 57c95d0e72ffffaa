"""A version binds the halves; the registry is the server's list of them."""

from typing import Literal

from pydantic import Field

from splitaudit_common.config import SERVER
from splitaudit_common.documents import Digest, Document, short
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Forget, Pair

ANY_EDGE = "*"
REGISTRY_FILE = "registry.json"


class Version(Document):
    format: Literal[1]
    server: Digest
    edges: dict[str, Digest] = Field(min_length=1)

    @classmethod
    def of(cls, pair: Pair) -> "Version":
        return cls(format=1, server=pair.server, edges={ANY_EDGE: pair.edge})

    @classmethod
    def binding(cls, server: str, edges: dict[str, str]) -> "Version":
        """Edges that all have one state are written as "*", so that one model has one id."""
        states = set(edges.values())
        return cls(format=1, server=server, edges={ANY_EDGE: states.pop()} if len(states) == 1 else edges)

    def state_of(self, node: str) -> str:
        state = self.server if node == SERVER else self.edges.get(node, self.edges.get(ANY_EDGE))
        if state is None:
            raise InputError(f"version {short(self.digest())} has no state for {node}")
        return state

    def pair(self, edge: str) -> Pair:
        return Pair(edge=self.state_of(edge), server=self.server)


class Claim(Document):
    """That a version has forgotten something which `before` knew."""

    before: Digest
    forget: Forget
    data: str = ""  # digest of the training data that the edges held at the time
    verdict: str | None = None


class Registered(Document):
    version: Version
    created: str
    origin: str
    claim: Claim | None = None


class Registry(Document):
    format: Literal[1]
    generation: int
    versions: dict[Digest, Registered]
    tags: dict[str, Digest]
