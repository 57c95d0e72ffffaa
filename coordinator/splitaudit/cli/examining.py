"""These commands audit a model and judge deletions."""

from pathlib import Path

from typer import Argument

from splitaudit.cli import options as opts, show_findings, show_site
from splitaudit.cli.commands import Shown, option, required
from splitaudit.cli.operating import Export, SkipAway, Start, Unverified, need_a_home
from splitaudit.cli.terminal import say
from splitaudit.inputs.checkpoints.naming import is_there
from splitaudit_common.errors import InputError
from splitaudit_common.user_code import is_onnx

METHODS = "retrain, finetune, gradient-ascent, neggrad+, random-labels, salun, scrub, ssd"


def _say_where(out: Path | None) -> None:
    if out:
        say(f"The report is {out / 'report.html'}; the signed record is {out / 'record.json'}.", errors=True)


def audit(
    target: opts.Target,
    estimating: opts.Estimating,
    checkpoint: opts.Checkpoint = None,
    version: str | None = option("On a site: a tag or an id. Default: live."),
    forget: list[str] | None = option("Default: every class.", "CLASS,..."),
    locations: str | None = option("Default: the first three.", "edge,server,joint,all"),
    calibration: str | None = option("Default: forget.", "forget,retain"),
    edge: opts.Edges = None,
    out: opts.Out = None,
) -> Shown:
    """Measure how far running statistics alone can fake a deletion (the paper's Algorithm 1)."""
    from splitaudit.judging.questions import AuditSettings
    from splitaudit_common.documents import checked

    settings = opts.given(
        locations=opts.items(locations), calibration=opts.items(calibration), **vars(estimating)
    )
    checked(AuditSettings, **settings)  # Bad settings are refused before any node is started.
    checkpoint = target.weights(checkpoint)
    model = target.subject(checkpoint, version)
    with target.open(checkpoint) as site:
        report = site.audit(model, forget=forget, edges=edge or (), out=out, **settings)
    _say_where(out)
    return Shown(report, show_findings.audit)


def verify(
    target: opts.Target,
    forgetting: opts.Forgetting,
    judging: opts.Judging,
    schedule: opts.Schedule,
    after: list[str] = required("A file, or on a site a version. Repeatable.", "MODEL"),
    # This takes the other files when the shell expands `--after *.pt`.
    more: list[str] | None = Argument(None, hidden=True),
    before: str | None = option("The model before the deletion.", "MODEL"),
    after_classes: str | None = option("The outputs of a smaller head.", "A,B"),
    edge: opts.Edges = None,
    out: opts.Out = None,
    csv: Path | None = option("Write the table of verdicts here.", "FILE"),
) -> Shown:
    """Judge a claimed deletion. Exits 0 on a pass, 4 on a finding, and 5 if nothing proves it."""
    from splitaudit.reports.spreadsheets import write_csv
    from splitaudit_common.files import check_out

    forget, claims = forgetting.required(), after + (more or [])
    check_out(csv and csv.parent)
    for name in () if target.site else filter(None, (before, *(judging.reference or ()), *claims)):
        if not is_there(name):
            raise InputError(f"there is no file {name}")
    if not (target.site or target.model or before) and is_onnx(claims[0]):
        target.model = claims[0]
    with target.open(None if target.site or not before else Path(before)) as site:
        settings = (
            opts.given(before=before, edges=edge, out=out) | judging.settings(target) | schedule.settings()
        )
        report = site.verify(after=claims, forget=forget, after_classes=opts.items(after_classes), **settings)
    if csv:
        write_csv(csv, report)
    _say_where(out)
    return Shown(report, show_findings.verification)


def unlearn(
    target: opts.Target,
    forgetting: opts.Forgetting,
    judging: opts.Judging,
    schedule: opts.Schedule,
    publishing: opts.Publishing,
    method: str = option(f"{METHODS}, or your own.", default="retrain"),
    bn: str = option("What happens to running statistics.", "recalibrate|frozen|update", "recalibrate"),
    constant: opts.Constants = None,
    checkpoint: opts.Checkpoint = None,
    start: Start = None,
    unverified: Unverified = False,
    skip_away: SkipAway = False,
    export: Export = None,
    out: opts.Out = None,
) -> Shown:
    """Derive a version without some data, and verify it. Exits as `verify` does."""
    from splitaudit_common.user_code import split_reference

    need_a_home(target, export)
    checkpoint = target.weights(checkpoint)
    model, forget = target.subject(checkpoint, start), forgetting.required()
    custom_method = split_reference(method)[1]
    if custom_method and target.site:
        raise InputError(f"no code is sent to a site: add {method} to `methods` in each edge's node.toml")
    settings = opts.given(method=custom_method or method, bn=bn, **vars(publishing)) | schedule.settings()
    settings |= opts.given(export=export, out=out, constants=opts.constants(constant) or None)
    settings |= judging.settings(target)
    with target.open(checkpoint, methods=(method,) if custom_method else ()) as site:
        made = site.unlearn(model, forget=forget, unverified=unverified, skip_away=skip_away, **settings)

    def render(_: object) -> None:
        show_findings.verification(made.verification)
        show_site.new_version(made, export, kept=bool(target.site))

    _say_where(out)
    return Shown(made, render, made.verification.exit_code)
