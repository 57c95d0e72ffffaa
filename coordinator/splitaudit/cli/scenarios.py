"""These commands each run a whole scenario by themselves."""

from pathlib import Path

from splitaudit.cli import show_findings
from splitaudit.cli.commands import Shown, flag, option, required
from splitaudit.cli.options import Constants, ModelOptions, Schedule, constants, items
from splitaudit.cli.terminal import progress_bar, say, table
from splitaudit_common.errors import InputError


def reproduce(
    data: str = required("CIFAR-10: a folder, or `cifar10` to download it.", "PATH"),
    out: Path = option("Keeps the work; run again to resume.", "DIR", default=Path("reproduction")),
    epochs: int = option("How many epochs to train the model for.", default=50),
    seed: int = option("For initial weights and the order of samples.", default=0),
    seeds: int = option("Train this many models, and give each finding with its spread.", "N", 1),
    device: str = option("Where the nodes compute.", "cpu|cuda", default="cpu"),
) -> Shown:
    """Run the paper's protocol, and print its Tables II and III beside ours."""
    from splitaudit.scenarios import reproduction

    def render(result: reproduction.Reproduction) -> None:
        for figures in (result.table_2, result.table_3):
            names = list(dict.fromkeys(name for row in figures for name in row.paper))
            rows = [
                [title, source, *(values.get(name, "") for name in names)]
                for row in figures
                for title, source, values in ((row.state, "paper", row.paper), ("", "ours", row.ours))
            ]
            table(["state", "", *names], rows, words=2)
        rows = [
            [
                finding.finding,
                f"{finding.held} of {seeds}" if seeds > 1 else "yes" if finding.holds else "no",
                finding.figures,
            ]
            for finding in result.findings
        ]
        table(["the paper's finding", "here", "our figures"], rows, words=3)
        held = sum(finding.holds for finding in result.findings)
        every = f", for each of {seeds} seeds" if seeds > 1 else ""
        say(
            f"{held} of the paper's {len(result.findings)} findings reproduce after {epochs} epochs{every}.",
            "bold",
        )

    with progress_bar() as progress:
        result = reproduction.reproduce(data, out, epochs, seed, device, progress, seeds)
    return Shown(result, render)


def _erasure_demo(out: Path | None) -> Shown:
    from splitaudit.scenarios.erasure_demo import ASKING, REQUEST, ErasureDemo, erasure_demo

    def render(result: ErasureDemo) -> None:
        learnt = "1. Edge and server processes learnt from customers' handwritten digits, over TLS"
        say(f"{learnt}: {result.learnt.test_accuracy:.1%} accurate.", "bold")
        say(f"2. Customer {ASKING} asked to be erased. That took {result.seconds:.1f} seconds.", "bold")
        say(result.erased.tallies[REQUEST])
        same = "the same" if result.replay_agrees else "ANOTHER"
        say(f"3. Solving afresh from the other records gives {same} model, bit for bit.", "bold")
        verdict = "checks offline, and nothing remains" if result.receipt_checks else "DOES NOT CHECK"
        say(f"4. The signed receipt {verdict}.", "bold")
        if out:
            say(f"Open {out / REQUEST / 'receipt.html'}. To check it yourself:")
            say(f"splitaudit check {out / REQUEST / 'receipt.json'} --trust {out / 'ca.pem'}")

    with progress_bar() as progress:
        result = erasure_demo(out, progress)
    return Shown(result, render, 0 if result.receipt_checks and result.replay_agrees else 4)


def demo(
    erase: bool = flag("--erase", "Run the other demo: erase a person, and check the receipt."),
    data: str = option("Any data that `audit` takes.", "PATH", default="digits"),
    out: Path | None = option("Keep the records, reports and checkpoints.", "DIR"),
) -> Shown:
    """Train a split model, fake a deletion and catch it, then delete honestly. Needs no download."""
    if erase and data != "digits":
        raise InputError("--erase makes up its own customers, so leave --data out")
    if erase:
        return _erasure_demo(out)
    from splitaudit.scenarios import demo as scenario

    def render(result: scenario.Demo) -> None:
        subject = result.phantom.gravest.subject
        trained = "1. Edge and server processes trained a model over TLS"
        say(f"{trained}: {result.test_accuracy:.1%} accurate.", "bold")
        say()
        say("2. The audit changed only BatchNorm's running statistics, for each class in turn.", "bold")
        show_findings.summary(result.audit.summary)
        say(result.audit.conclusion)
        say()
        say(f"3. That worst case is handed in as a deletion of {subject}.", "bold")
        show_findings.verdict(result.phantom)
        say()
        say(f"4. The model is retrained without {subject}.", "bold")
        show_findings.verdict(result.retrained)
        if out:
            say()
            say(f"Open {out / 'report.html'}. The signed record and the three checkpoints are beside it.")

    with progress_bar() as progress:
        result = scenario.demo(data, out, progress)
    # On the user's own data either verdict may come out otherwise, and the exit code then says so.
    return Shown(result, render, result.retrained.exit_code or (0 if result.phantom.exit_code == 4 else 5))


def drill() -> Shown:
    """Stage six failures, four of them the paper's, and catch them. Exits 0 only if all are caught."""
    from splitaudit.scenarios import drill as scenario

    def render(result: scenario.Drill) -> None:
        for number, failure in enumerate(result.failures, 1):
            say(f"{number}. {failure.staged}", "bold")
            say(f"   A hash of the parameters {'misses' if failure.parameter_hash_misses else 'shows'} it.")
            if failure.forget_accuracy:
                was, now = failure.forget_accuracy
                looks = ", which looks like a deletion" if failure.accuracy_accepts else ""
                say(f"   Accuracy on digit {result.forget} goes from {was:.0%} to {now:.0%}{looks}.")
            outcome = f"Caught by {failure.by}: {failure.finding}" if failure.caught else "NOT CAUGHT."
            say(f"   {outcome}", "green" if failure.caught else "red")
            say()
        say(f"Caught {sum(failure.caught for failure in result.failures)} of {len(result.failures)}.", "bold")

    with progress_bar() as progress:
        result = scenario.drill(progress)
    return Shown(result, render, 0 if result.all_caught else 4)


def benchmark(
    options: ModelOptions,
    schedule: Schedule,
    forget: str = required("Classes, or a random share of the records.", "CLASS|10%"),
    methods: str = option("Built in, or FILE.py:NAME.", "A,B", "retrain,finetune,salun,scrub,ssd"),
    seeds: int = option("How many models to train and unlearn from.", "N", 3),
    out: Path = option("Keeps the work and the tables; run again to resume.", "DIR", Path("benchmark")),
    marks: bool = flag("--marks", "Mark the data, and add what each method leaves of the marks."),
    constant: Constants = None,
) -> Shown:
    """Compare unlearning methods as papers do, with a verdict beside each. The schedule is the original's."""
    from splitaudit.reports.comparison import Benchmark
    from splitaudit.scenarios import benchmark as scenario

    def render(result: Benchmark) -> None:
        table(["method", *result.headings], [[row.method, *row.cells(result.marks)] for row in result.rows])
        say(result.conclusion, "bold")
        say(f"Open {out / 'benchmark.html'}. The JSON, CSV and LaTeX tables are beside it.")

    if not (options.model and options.data):
        raise InputError("give --model and --data")
    with progress_bar() as progress:
        result = scenario.benchmark(
            options.setup(marks=marks),
            forget.strip(),
            items(methods),
            seeds,
            out,
            schedule.settings(),
            progress,
            constants(constant),
        )
    return Shown(result, render)
