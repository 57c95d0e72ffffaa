"""Collects what every report says about the site and about the data that it was measured on."""

from collections.abc import Sequence

from splitaudit.judging.attestation import Attestation, Attested
from splitaudit.judging.evidence import Evidence
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.answers import DataSummary, Measurement
from splitaudit_common.evidence.questions import Attest, Forget, Survey


class SiteSummary(Document):
    """Holds the model's classes, a summary of each edge's data, and what the nodes attested."""

    classes: tuple[str, ...]
    data: dict[str, DataSummary]
    attestation: Attestation

    @property
    def has_statistics(self) -> bool:
        return any(node.measurement.statistics for node in self.attestation.nodes.values())


def survey(evidence: Evidence, edges: Sequence[str], forget: Forget) -> dict[str, DataSummary]:
    summaries = evidence.ask([(edge, Survey(forget=forget)) for edge in edges], DataSummary)
    return dict(zip(edges, summaries, strict=True))


def attestation_of(evidence: Evidence, edges: Sequence[str], replicas: Sequence[str] = ()) -> Attestation:
    names = [SERVER, *edges, *replicas]
    measurements = evidence.ask([(name, Attest()) for name in names], Measurement)
    # This stops an edge from being passed off as a replica, which need not account for any data.
    for _, testimony in evidence.opened:
        if testimony.node in replicas and testimony.role != "server":
            raise IntegrityError(f"{testimony.node} is no replica")
    attested = {
        name: Attested(
            signer="tpm" if (name, Attest()) in evidence.quoted else "software", measurement=measurement
        )
        for name, measurement in zip(names, measurements, strict=True)
    }
    return Attestation(
        nodes={name: attested[name] for name in (SERVER, *edges)},
        replicas={name: attested[name] for name in replicas},
    )


def summarise_site(evidence: Evidence, edges: Sequence[str], forget: Forget) -> SiteSummary:
    attestation = attestation_of(evidence, edges)
    measurements = [node.measurement for node in attestation.nodes.values()]
    # This stops halves of different versions from being presented as one site.
    if mismatches := attestation.mismatches():
        raise IntegrityError(mismatches[0])
    if len({measurement.classes for measurement in measurements}) > 1:
        raise IntegrityError("the nodes disagree on the classes of the model")
    return SiteSummary(
        classes=measurements[0].classes, data=survey(evidence, edges, forget), attestation=attestation
    )
