"""These commands need no running node."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Argument

import splitaudit
from splitaudit.cli import show_site
from splitaudit.cli.commands import Shown, open_site, option, required
from splitaudit.cli.options import Checkpoint, ModelOptions, Target, given
from splitaudit.cli.terminal import say, table, warn
from splitaudit_common.errors import InputError, listing

if TYPE_CHECKING:
    from splitaudit.judging.attestation import Attestation
    from splitaudit.reports.checking import SiteCheck
    from splitaudit_common.evidence.description import MarkedCopy


def check(
    record: Path = Argument(help="record.json, or an erasure's receipt.json."),
    trust: Path = required("The site's ca.pem, from a source that you trust.", "FILE"),
    records: Path | None = option("Record ids that the receipt must cover.", "FILE"),
    id_column: str | None = option("The column of --records that holds the ids.", "NAME"),
    subject: str | None = option("The person that the receipt must be for.", "ID"),
    key: Path | None = option(
        "For --records and --subject. Default: receipt.key, beside the receipt.", "FILE"
    ),
    site: Path | None = option("Also ask this site whether it is still as the receipt says.", "FILE"),
) -> Shown:
    """Check a record's signatures, and recompute its verdict. Exits 0 if it is genuine, whatever it found."""
    from splitaudit.reports import checking
    from splitaudit.reports.findings import AuditReport

    def render(result: checking.Checked) -> None:
        say(f"Trusting the CA with the SHA-256 fingerprint {result.ca_fingerprint}.")
        say("That file must come from a source that you trust: a forger can ship a CA beside a record.")
        if report := result.report:
            _genuine(result.time, report.setting.attestation, report.warnings)
            basis = "" if isinstance(report, AuditReport) else f", basis {report.basis}"
            verdict = result.verdict or "none, since an audit judges no claim"
            say(f"Verdict: {verdict} (rules {report.rules}{basis})", "bold")
            say(report.conclusion)
        elif receipt := result.erasure:
            _genuine(result.time, receipt.attestation, receipt.warnings)
            say(receipt.conclusion)
            overstated = receipt.verdict == "complete" and not receipt.complete
            verdict = "incomplete" if overstated else receipt.verdict
            say(f"Verdict: {verdict} (rules {receipt.rules}, basis {receipt.basis})", "bold")
        else:
            say(f"Integrity: FAILED, {result.problem}.", "bold red")
        if when := result.key_replaced:
            warn(
                [
                    f"Its signer's key was replaced at {when:%Y-%m-%d %H:%M} UTC. If that key was stolen, "
                    "rely only on a copy that you had before."
                ]
            )
        if (covered := result.records) and subject is not None:
            is_for, style = ("NOT ", "bold red") if covered.missing else ("", "bold green")
            say(f"Subject: the receipt is {is_for}for {subject}.", style)
        elif covered and covered.missing:
            missing = f"{len(covered.missing)} of the {covered.listed} ids: {listing(covered.missing)}"
            say(
                f"Records: NOT covered, {missing}. Write each as the request did, with or without its edge.",
                "bold red",
            )
        elif covered:
            say(f"Records: the receipt covers every id in the list ({covered.listed}).", "bold green")
        if result.site:
            _on_site(result.site)

    if records and subject is not None:
        raise InputError("give --records or --subject, and not both")
    ids = splitaudit.Records.read(records, id_column) if records else None
    ids = ids if subject is None else splitaudit.Subject(subject)
    checked = checking.check(record, trust, ids, key)
    if site:
        with open_site(site) as opened:
            checked = opened.check_site(checked)
    return Shown(checked, render)


def _on_site(result: "SiteCheck") -> None:
    for line in (*result.findings, *result.away.values()):
        say(line, "red")
    if result.findings:
        say("Site: NOT as the receipt says. It may have been put back from an older copy.", "bold red")
    elif result.away:
        say("Site: not every node could be asked.", "bold")
    else:
        say("Site: it still obeys the request, and keeps no model that was retired.", "bold green")


def _genuine(time: str | None, attestation: "Attestation", warnings: Sequence[str]) -> None:
    signers = ", ".join(
        f"{name} ({'TPM' if node.signer == 'tpm' else 'software key'})"
        for name, node in attestation.everyone.items()
    )
    say(f"Integrity: genuine. Made {time}, attested by {signers}.", "bold green")
    warn(warnings)


def inspect(
    options: ModelOptions,
    checkpoint: Checkpoint = None,
    sheet: Path | None = option("Draw samples of each class here, as the model sees them.", "FILE.png"),
) -> Shown:
    """Show a model's possible cuts, and what was understood of it, its checkpoint and its data."""
    if not (options.model or options.data):
        raise InputError("give --model, --data or both")
    setup = options.setup(checkpoint=checkpoint)
    from splitaudit.provision import inspecting

    def render(inspection: inspecting.Inspection) -> None:
        sizes = [f"{side} {part}" for part in ("weights", "BN") for side in ("edge", "server")]
        marked = {inspection.cut: f"{inspection.cut} *"}
        rows = [[marked.get(cut.layer, cut.layer), *list(vars(cut).values())[1:]] for cut in inspection.cuts]
        table(["cut after", "tensors", "bytes/sample", *sizes], rows)
        if data := inspection.data:
            index = {name: position for position, name in enumerate(data.classes)}
            if set(index) & set(inspection.classes):
                index = {name: position for position, name in enumerate(inspection.classes)}
            counts = zip(data.classes, data.train, data.test, strict=True)
            table(
                ["class", "index", "train", "test"],
                [(name, index.get(name, "-"), *split) for name, *split in counts],
            )
            if data.skipped:
                say(f"Files that are no samples: {listing(data.skipped, 10)}")
            say(
                f"Some samples are drawn in {sheet}."
                if sheet
                else "To see some samples, add --sheet FILE.png."
            )
        if inspection.ignored:
            say(f"Ignored in the checkpoint: {listing(inspection.ignored, 20)}")
        output = f"output {inspection.output}" if inspection.output else "only output"
        say(f"The scores are the model's {output}.")
        warn(inspection.notes)
        shape = "×".join(map(str, inspection.preprocessing.shape))
        summary = f"With inputs of {shape}, the model can be cut in {len(inspection.cuts)} places"
        say(f"{summary}; * marks {inspection.cut}.", "bold")

    return Shown(inspecting.inspect(setup, sheet), render)


def diff(
    *,
    before: str = Argument(help="A checkpoint, or on a site a version."),
    after: str = Argument(help="Another."),
    target: Target,
) -> Shown:
    """Compare two checkpoints or versions by layer. With --model, each side of the cut is shown apart."""
    if target.site:
        with target.open(None) as site:
            difference = site.diff(before, after)
    else:
        from splitaudit.workflows.diff_files import diff_files

        if not target.model and set(given(**vars(target))) - {"checkpoint_key", "data"}:
            raise InputError("options that describe the model need --model")
        setup = target.setup() if target.model else None
        difference = diff_files(Path(before), Path(after), setup, target.checkpoint_key)
    return Shown(difference, show_site.difference)


def mark(
    options: ModelOptions,
    marks: Path = required("The secret key. It is made if it is missing.", "KEY"),
    out: Path = required("The marked copy.", "FILE.npz"),
) -> Shown:
    """Write a copy of the data with faint marks, by which `verify` can tell whether a model has read it."""

    def render(copy: "MarkedCopy") -> None:
        shape = "×".join(map(str, copy.shape))
        say(
            f"Marked {copy.marked:,} training samples, and copied {copy.unmarked:,} test samples as they are."
        )
        say(f"Wrote {out}, whose samples are {copy.dtype} of {shape}.", "bold")
        say("Train on that, and end by estimating any BatchNorm statistics again on unmarked data.")
        say(f"To verify, give the unmarked data and --marks {marks}. Keep the key secret.")

    return Shown(splitaudit.mark(options.setup(), marks, out), render)
