"""The whole story on a testbed: a phantom is made and rejected, and an honest retrain passes."""

from pathlib import Path

from splitaudit.judging.audit import AuditReport, Row
from splitaudit.judging.judgement import VerifyReport
from splitaudit.setup.options import Setup
from splitaudit.setup.testbed import testbed
from splitaudit.site.examining import check_out
from splitaudit.site.fleet import Progress
from splitaudit_common.documents import Document


class Demo(Document):
    nodes: dict[str, str]
    test_accuracy: float | None
    rows: tuple[Row, ...]  # the audit's
    audit: AuditReport
    phantom: VerifyReport
    retrained: VerifyReport


def demo(data: str, out: Path | None, progress: Progress) -> Demo:
    """`out` gets the phantom's record, the other two in folders of their own, and the three checkpoints."""
    check_out(out)
    with testbed(Setup(data=data), progress) as site:
        trained = site.train(tag="original", activate=True)
        # `pooled`, since the 130 samples of one digit would hardly move an `ema` estimate.
        audit = site.audit(estimator="pooled", out=out and out / "audit")
        worst = audit.worst
        site.recalibrate(
            location=worst.location,
            calibration="forget",
            forget=worst.forget,
            estimator="pooled",
            tag="phantom",
        )
        phantom = site.verify(before="original", after="phantom", forget=worst.forget, out=out)
        honest = site.unlearn(
            forget=worst.forget, method="retrain", tag="retrained", out=out and out / "retrained"
        )
        if out:
            for tag in ("original", "phantom", "retrained"):
                site.export(out / f"{tag}.safetensors", tag)
        return Demo(
            nodes={name: node.address for name, node in site.fleet.nodes.items()},
            test_accuracy=trained.test_accuracy,
            rows=audit.rows,
            audit=audit,
            phantom=phantom,
            retrained=honest.verification,
        )
