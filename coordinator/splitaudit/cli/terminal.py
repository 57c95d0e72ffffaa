"""Everything that reaches the terminal passes through here, as text and never as markup."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from splitaudit.reports.plain_text import visible

if TYPE_CHECKING:
    from rich.console import Console

PIPE_WIDTH = 160


def _console(errors: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if errors else sys.stdout
    width = None if stream.isatty() else PIPE_WIDTH
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=width)


def say(text: str = "", style: str = "", errors: bool = False) -> None:
    _console(errors).print(visible(text), style=style or None, soft_wrap=True)


def warn(lines: Iterable[str]) -> None:
    for line in lines:
        say(f"note: {line}", "yellow", errors=True)


def agrees(question: str) -> bool:
    """Asks the user a question. Without a terminal it returns True, since a script has nobody to ask."""
    if not (sys.stdin and sys.stdin.isatty()):
        return True
    _console(errors=True).print(f"{visible(question)} [y/N] ", end="", soft_wrap=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], words: int = 1) -> None:
    """Prints a table. The first `words` columns are text, and the others are numbers that line up right."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, title in enumerate(headings):
        grid.add_column(Text(visible(title)), justify="left" if column < words else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(visible(cell)) for cell in row))
    _console().print(grid)
    say()


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yields a function that shows progress. It draws only on a terminal, so that logs hold results alone."""
    if not sys.stderr.isatty():
        yield lambda label, share: None
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=_console(errors=True), transient=True, redirect_stdout=False)
    task = bar.add_task("Preparing", total=1.001)  # It is never finished, which would stop its clock.

    def show(label: str, share: float) -> None:
        bar.start()  # The bar starts only once there is progress, since it would draw over a question.
        bar.update(task, description=label, completed=share)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
