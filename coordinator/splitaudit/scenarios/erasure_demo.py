"""The second demo: a site learns, a person asks to be erased, and an auditor checks the receipt."""

import shutil
import time
from pathlib import Path

import numpy as np
from PIL import Image

from splitaudit.cluster.tasks import Progress
from splitaudit.erasure.commands import erase
from splitaudit.inputs.records import Subject
from splitaudit.provision.launching import running
from splitaudit.provision.options import Setup
from splitaudit.provision.provisioning import write_site
from splitaudit.provision.scratch import scratch_folder
from splitaudit.reports.checking import check
from splitaudit.reports.outcomes import Erased, NewVersion
from splitaudit.workflows.coordinator import Coordinator
from splitaudit.workflows.replay import replay
from splitaudit.workflows.train import train
from splitaudit_common.documents import Document
from splitaudit_common.files import check_out

CUSTOMERS, ASKING, REQUEST = 200, "0042", "customer-request"


class ErasureDemo(Document):
    learnt: NewVersion
    erased: Erased
    seconds: float  # This runs from the request to its receipt.
    receipt_checks: bool
    replay_agrees: bool


def _write_digits(folder: Path) -> None:
    """Deals scikit-learn's handwritten digits out to made-up customers. Every fourth is for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (values, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        name = (
            f"test/{label}/{number}"
            if number % 4 == 0
            else f"train/{label}/cust{number % CUSTOMERS:04}_{number}"
        )
        (path := folder / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((values * 255 / 16).round().astype(np.uint8)).save(path)


def erasure_demo(out: Path | None, progress: Progress) -> ErasureDemo:
    """`out` gets the receipt, and the certificate by which to check it."""
    check_out(out)
    with scratch_folder() as folder:
        _write_digits(folder / "photos")
        setup = Setup(data=folder / "photos", subject_pattern=r"cust(\d+)_")
        with (
            Coordinator(write_site(folder / "site", setup, portable=False).site, progress) as site,
            running(site.fleet),
        ):
            # Untrained layers stand in for a pretrained encoder, so that nothing need be downloaded.
            learnt = train(site, "initial", solve=True, activate=True)
            started = time.perf_counter()
            erased = erase(site, REQUEST, Subject(ASKING), delete_originals=True, out=out or folder)
            seconds, replayed = time.perf_counter() - started, replay(site)
        authority = folder / "site" / "ca.pem"
        if out:
            shutil.copyfile(authority, out / "ca.pem")
        checked = check(Path(erased.receipts[REQUEST]), authority)
    return ErasureDemo(
        learnt=learnt,
        erased=erased,
        seconds=seconds,
        receipt_checks=checked.intact and bool(checked.complete),
        replay_agrees=replayed.outcome == "same",
    )
