"""`init`: a new site, which may start with the exclusions of an old one."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from splitaudit.cluster.config import SITE_FILE, SiteConfig
from splitaudit.judging.questions import Carried
from splitaudit.provision.options import Setup
from splitaudit.provision.provisioning import NewSite, write_site
from splitaudit.reports.checking import check
from splitaudit.reports.coverage import KEY_FILE, read_key
from splitaudit.reports.receipt_files import RECEIPT_FILE, receipts_in
from splitaudit.reports.receipts import ExactReport, ReceiptReport
from splitaudit.reports.remains import counted
from splitaudit.requests.drafting import check_name
from splitaudit.store.database import DATABASE_FILE, SiteDatabase
from splitaudit.store.requests import RequestSamples
from splitaudit_common.config import SERVER, ModelConfig
from splitaudit_common.documents import read_toml
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.requests import keyed_id
from splitaudit_common.evidence.version import ErasureRequest
from splitaudit_common.names import find_name
from splitaudit_common.registry.tables import REGISTRY_FILE, Changes, Registry
from splitaudit_common.states.provenance import GENESIS


@dataclass(frozen=True)
class _OldRequest:
    """A closed request of the old site, as its receipt and its key describe it."""

    report: ReceiptReport
    contents: RequestSamples | None  # A class needs none, since it is known by its name.


def init(
    folder: Path | str, setup: Setup, inventory: Path | None = None, receipts: Sequence[Path | str] = ()
) -> NewSite:
    """Writes a new site into `folder`. It excludes the data of `receipts`, which are files or folders."""
    old: dict[str, _OldRequest] = {}
    for file in receipts_in(receipts):
        request = _read(file)
        check_name(name := request.report.question.name)
        if old.setdefault(name, request).report.forget != request.report.forget:
            raise InputError(f"{file} and another receipt are both called {name}, but are for different data")
    return write_site(folder, setup, inventory, amend=partial(_exclude, old))


def _read(file: Path) -> _OldRequest:
    """Reads an old receipt. It can only keep data out, so the CA beside it or above it is trusted."""
    if not (ca := next(filter(Path.is_file, (p / "ca.pem" for p in file.absolute().parents)), None)):
        raise InputError(f"there is no ca.pem beside {file}. Put the old site's there.")
    if (report := (checked := check(file, ca)).erasure) is None:
        raise IntegrityError(f"{file} is no genuine receipt: {checked.problem or 'it is a record'}")
    if report.forget.classes:
        return _OldRequest(report, None)
    carried = (report.later and report.later.question.carried) or report.question.carried
    carried = carried or _ids_alone(report, file)
    key = read_key(file.with_name(KEY_FILE), f"{RECEIPT_FILE} says which data it erased only with its key")
    if keyed_id(key, "") != carried.key:
        raise InputError(f"{file.with_name(KEY_FILE)} is not the key of the receipt beside it")
    return _OldRequest(
        report,
        RequestSamples(format=1, key=key, others=carried.samples, ids=carried.ids, subjects=carried.subjects),
    )


def _ids_alone(report: ReceiptReport, file: Path) -> Carried:
    """Receipts of formats 1 and 2 do not list samples. Some have their records' ids, which will do."""
    if not (isinstance(report, ExactReport) and report.question.ids):
        raise InputError(
            f"{file} is from an earlier release, and does not say which samples it erased. Leave it out, and "
            "open a request for that data on the new site before you train."
        )
    return Carried(key=report.question.key, ids=report.question.ids, samples=(), preprocessing=GENESIS)


def _exclude(old: dict[str, _OldRequest], site: Path, model: ModelConfig) -> list[str]:
    """Enters the requests as closed. Every edge is then told of them before it does any work."""
    if not old:
        return []
    edges, classes, erasures = tuple(read_toml(SiteConfig, site / SITE_FILE).edges), list(model.classes), {}
    for name, request in old.items():
        report, contents = request.report, request.contents
        carried = report.question.carried
        if report.forget.edge and carried and carried.preprocessing != model.preprocessing.digest():
            raise InputError(
                f"the data of request {name} is known only as the old site prepared it. Give the same "
                "--resize, --crop, --mean, --std and --exif or --no-exif as that site had."
            )
        # A class that the new model lacks gets a label all the same, so that it is never learnt as a new one.
        classes += [each for each in report.class_names if find_name(each, classes) is None]
        labels = sorted(find_name(each, classes) or 0 for each in report.class_names)
        erasures[name] = ErasureRequest(
            forget=Forget(classes=tuple(labels)) if labels else report.forget,
            before=GENESIS,
            opened=report.opened.isoformat(),
            edges=edges,
            state="closed",
            contents=len(contents.every) if contents else None,
            records=report.records,
            by=report.by,
            class_names=report.class_names,
            carried=True,
            remains=(),
        )
    with closing(SiteDatabase(site / DATABASE_FILE)) as database:
        for name, request in old.items():
            database.requests.keep(name, None, request.contents)
    with closing(Registry.open(site / SERVER / "store" / REGISTRY_FILE)) as registry:
        [(first_name, first)] = registry.versions.items()
        untrained = first.origin == "untrained"
        facts = registry.site.replacing(added_classes=classes[len(model.classes) :])
        registry.write(
            Changes(facts, {first_name: first.replacing(without=tuple(old) if untrained else ())}, erasures)
        )
    notes = [f"The site excludes the data of {counted(len(old), 'earlier erasure request')}."]
    return notes if untrained else [*notes, "Nothing shows that the checkpoint is free of that data."]
