"""Gathers the logs on which a verification rests, and keeps each edge's excerpt for when it is away."""

from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from splitaudit.cluster.session import Cluster
from splitaudit.judging.excerpts import excerpts_for
from splitaudit.judging.history import Logs
from splitaudit.judging.questions import VerifyQuestion
from splitaudit.judging.results import VerifyResult
from splitaudit_common.documents import Document, parse
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.answers import Excerpt, Vouched
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.signing import Signed


class _Kept(Document):
    format: Literal[1]
    testimonies: tuple[Signed, ...]


def _folder(cluster: Cluster) -> Path:
    return cluster.fleet.folder / "log_excerpts"  # No edge can have this name.


def logs_for(cluster: Cluster, question: VerifyQuestion) -> Logs:
    absent, time = (*question.away, *question.left_out), datetime.now(timezone.utc)
    for version in dict.fromkeys(claim.version.digest() for claim in question.after):
        for path in filter(Path.exists, (_folder(cluster) / f"{version}-{edge}.json" for edge in absent)):
            # Its certificate may have expired, and then the edge must be asked again.
            with suppress(IntegrityError):
                for signed in parse(_Kept, path.read_bytes(), path, IntegrityError).testimonies:
                    cluster.evidence.admit_earlier(signed, time, absent)
    return excerpts_for(cluster.evidence, question)


def keep_excerpts(cluster: Cluster, result: VerifyResult) -> None:
    """Keeps the excerpts of retrains, whose proof runs through the log of every edge that took part."""
    retrains = [
        claim.version for claim in result.claims if any(judgement.retrained for judgement in claim.judgements)
    ]
    if not retrains or len(cluster.fleet.edges()) < 2:
        return
    kept = cluster.fleet.registry().kept_versions
    for path in _folder(cluster).glob("*.json"):
        if path.name.partition("-")[0] not in kept:
            path.unlink()
    for edge in cluster.edges:
        own = [(signed, testimony) for signed, testimony in cluster.evidence.opened if testimony.node == edge]
        excerpts = tuple(
            signed
            for signed, testimony in own
            if any(isinstance(fact.answer, Excerpt | Vouched) for fact in testimony.facts)
        )
        for version in retrains if excerpts else ():
            write_atomically(
                _folder(cluster) / f"{version}-{edge}.json", _Kept(format=1, testimonies=excerpts).to_json()
            )
