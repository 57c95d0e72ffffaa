"""Commands that audit a model and judge deletions."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from splitaudit.cli.operating import Export, SkipAway, Start, Unverified, need_a_home
from splitaudit.cli.options import (
    Checkpoint,
    Edges,
    Estimating,
    Forgetting,
    Json,
    Out,
    Publishing,
    Schedule,
    Target,
    given,
    items,
)
from splitaudit.cli.terminal import say, show
from splitaudit_common.errors import InputError

Reference = Annotated[str | None, Option(metavar="MODEL", help="A model retrained without the data.")]


def _say_where(out: Path | None) -> None:
    if out:
        say(f"The report is {out / 'report.html'}; the signed record is {out / 'record.json'}.", errors=True)


def audit(
    target: Target,
    estimating: Estimating,
    checkpoint: Checkpoint = None,
    version: Annotated[str | None, Option(help="On a site: a tag or an id. Default: live.")] = None,
    forget: Annotated[list[str] | None, Option(metavar="CLASS,...", help="Default: every class.")] = None,
    locations: Annotated[
        str | None, Option(metavar="edge,server,joint,all", help="Default: the first three.")
    ] = None,
    calibration: Annotated[str | None, Option(metavar="forget,retain", help="Default: forget.")] = None,
    edge: Edges = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Measure how far running statistics alone can fake a deletion (the paper's Algorithm 1)."""
    from splitaudit.cli.show_findings import show_audit
    from splitaudit.judging.questions import AuditSettings
    from splitaudit_common.documents import checked

    settings = given(locations=items(locations), calibration=items(calibration), **vars(estimating))
    checked(AuditSettings, **settings)  # before any node is started
    model = target.subject(checkpoint, version)
    with target.open(checkpoint) as site:
        report = site.audit(model, forget=forget, edges=edge or (), out=out, **settings)
    _say_where(out)
    show(report, as_json, show_audit, report.exit_code)


def verify(
    target: Target,
    forgetting: Forgetting,
    after: Annotated[list[str], Option(metavar="MODEL", help="A file, or on a site a version. Repeatable.")],
    more: Annotated[list[str] | None, Argument(hidden=True)] = None,  # so that --after *.pt works
    before: Annotated[str | None, Option(metavar="MODEL", help="The model before the deletion.")] = None,
    reference: Reference = None,
    after_classes: Annotated[str | None, Option(metavar="A,B", help="The outputs of a smaller head.")] = None,
    edge: Edges = None,
    out: Out = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write the table of verdicts here.")] = None,
    as_json: Json = False,
) -> None:
    """Judge a claimed deletion. Exits 0 on a pass, 4 on a finding and 5 when inconclusive."""
    from splitaudit.cli.show_findings import show_verification
    from splitaudit.reports.writing import check_out

    forget, claims = forgetting.required(), after + (more or [])
    check_out(csv and csv.parent)
    for name in () if target.site else filter(None, (before, reference, *claims)):
        if not Path(name).is_file():
            raise InputError(f"there is no file {name}")
    with target.open(None if target.site or not before else Path(before)) as site:
        report = site.verify(
            before=before,
            after=claims,
            forget=forget,
            reference=reference,
            after_classes=items(after_classes),
            edges=edge or (),
            out=out,
        )
    if csv:
        from splitaudit.reports.spreadsheets import write_csv

        write_csv(csv, report)
    _say_where(out)
    show(report, as_json, show_verification, report.exit_code)


def unlearn(
    target: Target,
    forgetting: Forgetting,
    schedule: Schedule,
    publishing: Publishing,
    method: Annotated[
        str, Option(help="retrain, finetune, gradient-ascent, neggrad+, random-labels, or your own.")
    ] = "retrain",
    bn: Annotated[
        str, Option(metavar="recalibrate|frozen|update", help="What happens to running statistics.")
    ] = "recalibrate",
    checkpoint: Checkpoint = None,
    start: Start = None,
    reference: Reference = None,
    unverified: Unverified = False,
    skip_away: SkipAway = False,
    export: Export = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Derive a version without some data, and verify it. Exits as `verify` does."""
    from splitaudit.cli.show_findings import show_verification
    from splitaudit.cli.show_site import show_new_version
    from splitaudit_common.user_code import split_reference

    need_a_home(target, export)
    model, forget = target.subject(checkpoint, start), forgetting.required()
    own = split_reference(method)[1]
    if own and target.site:
        raise InputError(f"no code is sent to a site: add {method} to `methods` in each edge's node.toml")
    settings = given(method=own or method, bn=bn, **vars(schedule), **vars(publishing))
    with target.open(checkpoint, methods=(method,) if own else ()) as site:
        made = site.unlearn(
            model,
            forget=forget,
            reference=reference,
            unverified=unverified,
            skip_away=skip_away,
            export=export,
            out=out,
            **settings,
        )

    def render(_: object) -> None:
        show_verification(made.verification)
        show_new_version(made, export, kept=bool(target.site))

    _say_where(out)
    show(made, as_json, render, made.verification.exit_code)
