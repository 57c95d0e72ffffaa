"""The demo makes a phantom on a testbed and sees it rejected, and then sees an honest retrain pass."""

from pathlib import Path

from splitaudit.cluster.tasks import Progress
from splitaudit.judging.results import Row
from splitaudit.provision.launching import running, throwaway_site
from splitaudit.provision.options import Setup
from splitaudit.reports.findings import AuditReport, VerifyReport
from splitaudit.workflows.audit import audit
from splitaudit.workflows.coordinator import Coordinator
from splitaudit.workflows.exports import export
from splitaudit.workflows.recalibrate import recalibrate
from splitaudit.workflows.train import train
from splitaudit.workflows.unlearn import unlearn
from splitaudit.workflows.verify import verify
from splitaudit_common.documents import Document
from splitaudit_common.files import check_out


class Demo(Document):
    nodes: dict[str, str]
    test_accuracy: float | None
    rows: tuple[Row, ...]  # These are the audit's rows.
    audit: AuditReport
    phantom: VerifyReport
    retrained: VerifyReport


def demo(data: str, out: Path | None, progress: Progress) -> Demo:
    """Runs the demo.

    `out` gets the phantom's record, the other two records in folders of their own, and the three checkpoints.
    """
    check_out(out)
    with throwaway_site(Setup(data=data)) as file, Coordinator(file, progress) as site, running(site.fleet):
        trained = train(site, tag="original", activate=True)
        # The estimator is `pooled`, since the 130 samples of one digit would hardly move an `ema` estimate.
        audited = audit(site, estimator="pooled", out=out and out / "audit")
        worst = audited.worst
        forget, kept = worst.forget, out and out / "retrained"
        options = {"location": worst.location, "calibration": "forget", "estimator": "pooled"}
        recalibrate(site, forget=forget, tag="phantom", activate=False, **options)
        phantom = verify(site, before="original", after="phantom", forget=forget, out=out)
        honest = unlearn(site, forget=forget, method="retrain", tag="retrained", out=kept)
        if out:
            for tag in ("original", "phantom", "retrained"):
                export(site, out / f"{tag}.safetensors", tag)
        return Demo(
            nodes={name: node.address for name, node in site.fleet.nodes.items()},
            test_accuracy=trained.test_accuracy,
            rows=audited.rows,
            audit=audited,
            phantom=phantom,
            retrained=honest.verification,
        )
