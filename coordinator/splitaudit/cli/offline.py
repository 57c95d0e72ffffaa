"""Commands that need no running node."""

from pathlib import Path

from typer import Argument

from splitaudit.cli import show_site
from splitaudit.cli.commands import Shown, required
from splitaudit.cli.options import Checkpoint, ModelOptions, Target, given
from splitaudit.cli.terminal import say, table, warn
from splitaudit_common.errors import InputError


def check(
    record: Path = Argument(help="record.json, or an erasure's receipt.json."),
    trust: Path = required("The site's ca.pem, from a source that you trust.", "FILE"),
) -> Shown:
    """Check a record's signatures, and recompute its verdict. Exits 0 if it is genuine, whatever it found."""
    from splitaudit.reports import checking
    from splitaudit.reports.findings import AuditReport, ErasureReport

    def render(result: checking.Checked) -> None:
        say(f"Trusting the CA with the SHA-256 fingerprint {result.ca_fingerprint}.")
        say("That file must come from a source that you trust: a forger can ship a CA beside a record.")
        found = result.report or result.erasure
        if found is None:
            return say(f"Integrity: FAILED, {result.problem}.", "bold red")
        nodes = (found.attestation if isinstance(found, ErasureReport) else found.setting.attestation).nodes
        signers = ", ".join(
            f"{name} ({'TPM' if n.signer == 'tpm' else 'software key'})" for name, n in nodes.items()
        )
        say(f"Integrity: genuine. Made {result.time}, attested by {signers}.", "bold green")
        warn(found.warnings)
        basis = "" if isinstance(found, AuditReport) else f", basis {found.basis}"
        rules = f" (rules {found.rules}{basis})"
        say(f"Verdict: {result.verdict or 'none, since an audit judges no claim'}{rules}", "bold")
        return say(found.conclusion)

    result = checking.check(record, trust)
    return Shown(result, render, 0 if result.intact else 4)


def inspect(options: ModelOptions, checkpoint: Checkpoint = None) -> Shown:
    """List a model's possible cuts, and the classes and counts of its data."""
    if not (options.model or options.data):
        raise InputError("give --model, --data or both")
    setup = options.setup(checkpoint=checkpoint)
    from splitaudit.provision import inspecting

    def render(found: inspecting.Inspection) -> None:
        sizes = [f"{side} {part}" for part in ("weights", "BN") for side in ("edge", "server")]
        marked = {found.cut: f"{found.cut} *"}
        rows = [[marked.get(c.layer, c.layer), *list(vars(c).values())[1:]] for c in found.cuts]
        table(["cut after", "tensors", "bytes/sample", *sizes], rows)
        if data := found.data:
            counts = zip(data.classes, range(len(data.classes)), data.train, data.test, strict=True)
            table(["class", "index", "train", "test"], counts)
        warn(found.notes)
        shape = "×".join(map(str, found.preprocessing.shape))
        said = f"With inputs of {shape}, the model can be cut in {len(found.cuts)} places"
        say(f"{said}; * marks {found.cut}.", "bold")

    return Shown(inspecting.inspect(setup), render)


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
