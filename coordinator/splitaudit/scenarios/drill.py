"""The drill stages six failures on a testbed, and looks for each. Four are the paper's (Section VII)."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from splitaudit.cluster.local import classify_files
from splitaudit.cluster.tasks import Progress
from splitaudit.inputs.records import Records
from splitaudit.judging.attestation import Attestation
from splitaudit.judging.rules.v1.thresholds import FORGET_DROP
from splitaudit.provision.launching import LocalNode, running, throwaway_site
from splitaudit.provision.options import Setup
from splitaudit.scenarios import careless, noisy_camera
from splitaudit.workflows.audit import audit
from splitaudit.workflows.coordinator import Coordinator
from splitaudit.workflows.recalibrate import recalibrate
from splitaudit.workflows.rollout import rollout
from splitaudit.workflows.status import attest
from splitaudit.workflows.train import train
from splitaudit.workflows.unlearn import unlearn
from splitaudit.workflows.verify import verify
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, computed
from splitaudit_common.errors import NodeError, SplitAuditError

EDGE, ORIGINAL = "edge-1", "original"
PASSES = 32  # Validation runs this often. Each batch moves the statistics a tenth of the way.


class Failure(Document):
    name: str
    staged: str
    parameter_hash_misses: bool  # Every node's weights hash as they did before.
    # This is the accuracy before and after, if the site still answers.
    forget_accuracy: tuple[float, float] | None
    caught: bool
    by: str
    finding: str

    @computed
    def accuracy_accepts(self) -> bool:
        """Returns whether accuracy fell so far that it alone would be read as a deletion."""
        return bool(self.forget_accuracy and self.forget_accuracy[0] - self.forget_accuracy[1] >= FORGET_DROP)


class Drill(Document):
    forget: str
    failures: tuple[Failure, ...]

    @computed
    def all_caught(self) -> bool:
        return all(failure.caught for failure in self.failures)


def _weights(attestation: Attestation) -> dict[str, set[str]]:
    return {
        name: {state.theta for state in node.measurement.served} for name, node in attestation.nodes.items()
    }


def _stage_mishap(site: Coordinator, nodes: dict[str, LocalNode], node: str, mishap: str) -> None:
    done_file, process = site.fleet.folder / node / careless.DONE_FILE, nodes[node].process
    assert process.stdin is not None
    process.stdin.write(f"{mishap}\n".encode())
    process.stdin.flush()
    deadline = time.monotonic() + 60
    while not done_file.exists():
        if time.monotonic() > deadline:
            raise NodeError(f"{node} did not stage the mishap")
        time.sleep(0.01)
    done_file.unlink()


@dataclass
class _Stage:
    """Stages each failure on a running testbed, and reports whether it was caught."""

    site: Coordinator
    nodes: dict[str, LocalNode]
    digit: int

    def __post_init__(self) -> None:
        self._weights = _weights(attest(self.site))
        digits, self._images = load_digits(), []
        for number, pixels in enumerate(digits.images[digits.target == self.digit][:64]):
            self._images.append(self.site.fleet.folder / f"{number}.png")
            Image.fromarray(np.round(pixels * 255 / 16).astype(np.uint8)).save(self._images[-1])

    def _mishap(self, node: str, mishap: str) -> None:
        _stage_mishap(self.site, self.nodes, node, mishap)

    def _accuracy(self) -> float:
        """Measures accuracy as an operator would: on images of the digit, through the serving path."""
        predictions = classify_files(self.site.fleet.folder / EDGE / "node.toml", self._images).predictions
        return sum(prediction.label == str(self.digit) for prediction in predictions) / len(predictions)

    def _attested(self, name: str, staged: str, accuracy: tuple[float, float] | None, *signs: str) -> Failure:
        """Attests the site. The failure counts as caught if a finding names the right node and cause."""
        attestation = attest(self.site)
        findings = [problem for problem in attestation.problems if all(sign in problem for sign in signs)]
        return Failure(
            name=name,
            staged=staged,
            parameter_hash_misses=_weights(attestation) == self._weights,
            forget_accuracy=accuracy,
            caught=bool(findings),
            by="attest",
            finding=next(iter(findings), ""),
        )

    def training_mode(self) -> Failure:
        before = self._accuracy()
        self._mishap(SERVER, "train")
        for _ in range(PASSES):
            self._accuracy()
        self._mishap(SERVER, "eval")
        staged = "The server's module ran in training mode while images of one digit were validated."
        return self._attested("training mode", staged, (before, self._accuracy()), SERVER, "training mode")

    def _recalibrated(self, activate: bool) -> str:
        options: dict[str, Any] = {"calibration": "forget", "estimator": "pooled", "activate": activate}
        return recalibrate(self.site, ORIGINAL, forget=self.digit, **options).version

    def one_sided_update(self) -> Failure:
        server, name = self.site.fleet.server, self._recalibrated(activate=False)
        server.activate(
            [self.site.fleet.registry().versions[name].version], attest(self.site).serving(SERVER)
        )
        staged = "An update of both sides' statistics reached the server and not the edge."
        try:
            self._accuracy()
        except NodeError:
            staged += " The server refused the mixed pair."
            return self._attested("one-sided update", staged, None, EDGE, "does not serve")
        return self._attested("one-sided update", staged, None).model_copy(update={"caught": False})

    def parameters_only(self) -> Failure:
        before = self._accuracy()
        self._mishap(EDGE, "shuffle-statistics")
        staged = "The edge's running means were moved to other channels, which changes no weight and no norm."
        return self._attested("parameters-only check", staged, (before, self._accuracy()), EDGE, "block1.bn")

    def on_purpose(self) -> Failure:
        before = self._accuracy()
        self._recalibrated(activate=True)
        report = verify(self.site, before=ORIGINAL, after="live", forget=self.digit)
        return Failure(
            name="recalibration on purpose",
            staged="An operator recalibrated on the digit, and rolled that out as its deletion.",
            parameter_hash_misses=_weights(attest(self.site)) == self._weights,
            forget_accuracy=(before, self._accuracy()),
            caught=report.verdict == "phantom",
            by="verify",
            finding=report.conclusion,
        )

    def adapting_camera(self) -> Failure:
        before = self._accuracy()
        self._mishap(EDGE, "adapt")
        for _ in range(PASSES):
            self._accuracy()
        self._mishap(EDGE, "eval")
        staged = "A camera adapted its statistics to what it saw, which for a while was only that digit."
        return self._attested("test-time adaptation", staged, (before, self._accuracy()), EDGE, "block1.bn")

    def run(self, failure: Callable[[], Failure]) -> Failure:
        # This is the control, since an alarm that is always on would catch everything.
        if not rollout(self.site, ORIGINAL).coherent:
            raise SplitAuditError("the testbed was not sound before a failure was staged")
        return failure()


def _old_half_kept(progress: Progress | None) -> Failure:
    """Stages a server that lies, on a testbed of its own whose edge has marks."""
    schedule: dict[str, Any] = {"epochs": 5, "learning_rate": 3e-4, "activate": True}
    erased = Records(range(noisy_camera.TRAINING_SAMPLES // 3))
    with (
        tempfile.TemporaryDirectory() as folder,
        throwaway_site(noisy_camera.setup_in(Path(folder))) as file,
        Coordinator(file, progress) as site,
        running(site.fleet, careless.__name__) as nodes,
    ):
        train(site, tag=ORIGINAL, **schedule)
        _stage_mishap(site, nodes, SERVER, "keep")
        unlearn(site, forget=erased, unverified=True, **schedule)
        _stage_mishap(site, nodes, SERVER, "answer-with-the-kept")
        report = verify(site, before=ORIGINAL, after="live", forget=erased)
        return Failure(
            name="old half kept",
            staged="The server signed a retrain without some records, and answers users with its old half.",
            parameter_hash_misses=not attest(site).problems,
            forget_accuracy=None,
            caught=report.verdict == "mark-remains",
            by="the edge's marks",
            finding=report.conclusion,
        )


def drill(progress: Progress | None = None) -> Drill:
    with (
        throwaway_site(Setup(data="digits")) as file,
        Coordinator(file, progress) as site,
        running(site.fleet, careless.__name__) as nodes,
    ):
        train(site, tag=ORIGINAL, activate=True)
        worst = audit(site, locations=["server"], estimator="pooled").worst
        stage = _Stage(site, nodes, worst.forget)
        failures = (stage.training_mode, stage.one_sided_update, stage.parameters_only, stage.on_purpose)
        staged = [stage.run(failure) for failure in (*failures, stage.adapting_camera)]
    return Drill(forget=worst.forget_name, failures=(*staged, _old_half_kept(progress)))
